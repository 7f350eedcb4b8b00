"""Requests to an engine and outputs back, over ZeroMQ.

The rules of delivery use no socket and no clock: `result_cache` and `dispatcher` on the engine's
side, `subscriptions` on the client's. `server` and `connection` give them sockets and a thread.
"""
