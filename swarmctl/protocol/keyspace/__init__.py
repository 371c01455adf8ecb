"""One replica's own keys: issuing dots, merging, deleting, pruning and reading. Nothing here sends a message."""
