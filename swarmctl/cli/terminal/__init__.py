"""The terminal: output, prompts, signals, completion and exit statuses."""
