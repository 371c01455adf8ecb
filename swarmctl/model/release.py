"""The version of this code, and of each format that outlives a process."""

VERSION = "0.3.0"

CONFIG_FORMAT = 3
CONTEXT_FORMAT = 1
FRAME_FORMAT = 4
STORE_FORMAT = 3
