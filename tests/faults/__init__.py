"""The fault table, with real processes.

`make test` runs it with short limits and loose time bounds. `make soak` runs it with the real
limits, the stated times and the full sizes.
"""
