"""The process that fills a mirror and runs statements on it. Only this package loads apsw: a current SQLite."""
