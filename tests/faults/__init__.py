"""The fault table, with real processes. `make test` runs it with short limits; `make soak` with the real ones."""
