"""Getting a request to a replica and its reply back, blocking or with asyncio."""
