"""What `make test-release` checks: the installed package, and release 1.1 from git as a peer."""
