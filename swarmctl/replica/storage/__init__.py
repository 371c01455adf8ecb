"""The SQLite store, and its recovery from damage."""
