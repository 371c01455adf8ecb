"""What runs on a server for the operator, alike on local and real ones. It needs only Python 3.10's own library."""
