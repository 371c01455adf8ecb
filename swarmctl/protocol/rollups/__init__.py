"""Counting a log's entries into summaries, so that the entries can go."""
