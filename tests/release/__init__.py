"""What a program written against the release relies on. Additions are allowed, changes are not.

`record` runs `surface`, `calls` and `exchanges` on the released tree, and saves what they saw in
`recorded/`. The tests run them on today's tree, and compare. `peers/` connects the two versions.
"""
