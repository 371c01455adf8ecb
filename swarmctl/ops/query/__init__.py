"""Read-only SQL: the tables that a statement needs are copied into a scratch database, and it runs there."""
