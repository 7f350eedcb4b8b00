"""What makes tokens. Read `base.py` for the interface, and `runner.py` for the loop."""
