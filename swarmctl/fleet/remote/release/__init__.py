"""Packing swarmctl's server side for a server, whose Python and processor may differ from the operator's."""
