"""The caller's end."""
