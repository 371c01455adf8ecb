"""Turning values, records and text into bytes and back, checking them on the way."""
