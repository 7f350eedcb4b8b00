"""What only the commands use."""
