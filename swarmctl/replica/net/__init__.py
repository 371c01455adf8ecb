"""The replica's sockets: its listener, its clients' sessions and its peers to peers."""
