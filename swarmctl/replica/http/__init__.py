"""The data operations as HTTP and JSON, and the metrics, on the replica's own port.

This is imported at the first HTTP request, so a replica that gets none never loads h11. What a Python client does
in its own process, such as folding slots into a value, happens here in the replica's: so every reply is bounded, and
nothing is kept between requests.
"""
