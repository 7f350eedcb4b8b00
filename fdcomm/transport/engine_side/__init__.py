"""The engine's end."""
