"""The operator's work on keys."""
