"""Release 1.1, taken from git, beside today's tree. `make test-release` runs these."""
