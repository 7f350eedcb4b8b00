"""The released version and today's, as each other's peers, in real processes.

`make test-release` runs these. They take the released tree from the repository's history.
"""
