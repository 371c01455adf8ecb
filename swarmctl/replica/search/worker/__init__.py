"""The process that fills a mirror and runs statements on it. Only it loads apsw, which brings a current SQLite."""
