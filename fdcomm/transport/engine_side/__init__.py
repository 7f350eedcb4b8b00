"""The engine's end of the transport.

`server` has the thread and the lock. What the lock guards are plain rules, with no socket or clock:

    dispatcher      what each message from a client does; replay is `Dispatcher._attach`
    roster          which clients have a place
    request_queue   the requests that wait for the engine
    result_cache    a log of outputs for each request
    sender          a cursor in a log for each reader, and what to send it next
"""
