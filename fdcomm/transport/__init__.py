"""Requests to an engine and outputs back, over ZeroMQ.

The rules of delivery use no socket and no clock: `result_cache`, `subscriber` and `dispatcher` on the
engine's side, `subscriptions` and `health` on the client's. `server` and `connection` give them a
thread, and sockets from `routes` and `links`.
"""
