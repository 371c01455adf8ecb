"""The WireGuard mesh between the servers."""
