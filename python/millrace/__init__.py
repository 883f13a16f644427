"""Millrace's Python half: `from millrace import harvest`."""
