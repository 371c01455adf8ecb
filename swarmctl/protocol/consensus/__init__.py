"""What a majority of the deciders must agree on: one register, kept with CASPaxos, whose value is a batch of slots.

docs/consensus.md gives the design. Two rules carry it:

- No dot is proposed twice, and none reaches a store before it is decided. So a dot under anyone's progress is decided.
- A decider accepts a batch only when its store holds all those before it. So the store is the log.
"""
