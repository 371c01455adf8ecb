"""What a majority of the deciders must agree on: one register, kept with CASPaxos, whose value is a batch of slots.

`acceptor.py` votes, `proposer.py` makes batches, and `recovery.py` says when a decider may vote. Any replica has a
command carried out through `client.py`, which locates the proposer with `finder.py`. What commands mean is in
`decided/`.

docs/consensus.md gives the design, and follows a write through a failover. Two rules carry it:

- No dot is proposed twice, and none reaches a store before it is decided. So a dot under anyone's progress is decided.
- A decider accepts a batch only when its store holds all those before it. So the store is the log.
"""
