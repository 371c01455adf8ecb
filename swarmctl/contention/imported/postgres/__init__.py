"""PostgreSQL's own log: from lines to entries, from statements to rows, and from both to attempts."""
