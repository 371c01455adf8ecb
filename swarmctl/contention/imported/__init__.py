"""From the logs of another store to counts, predictions and SQL."""
