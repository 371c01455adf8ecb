"""What goes over a connection: frames, the handshake, and every message, request and reply."""
