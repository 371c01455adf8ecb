"""Events in, findings and advice out.

`live` works from the replicas' contention logs and `imported` from the logs of other stores; both make a
`findings.ContentionReport`. Nothing here touches a swarm or prints. A figure that can't be known is None, and one
that is estimated says so.
"""
