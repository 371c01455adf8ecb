"""How an `update` uses its value, told without calling its function again.

`bytecode` follows every path through the function, with `symbols` in place of values. `forms` names what it found, and
`hindsight` adds what only shows later. What can't be followed is "unclear", which neither advises sharding nor bars it.
"""
