"""What a store holds: clocks, slots, the kinds of slot, and what the siblings of each add up to."""
