"""Requests to an engine and outputs back, over ZeroMQ.

Begin with `modes`. Then `engine_side` has the `Server` and `caller_side` the `Client`. The other
modules here are what the two ends share.
"""
