"""Answering reads, once the store holds what the read must see."""
