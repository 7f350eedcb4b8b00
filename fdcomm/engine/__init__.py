"""What makes tokens: the `Engine` interface, the `Runner` that drives one, and a small model to try."""
