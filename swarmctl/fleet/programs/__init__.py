"""The agents' programs, as they lie on the operator's disk."""
