"""The engine's end of the transport: the course's `Engine`, without the model.

`server` has the thread and the lock. What the lock guards are plain rules, with no socket or clock:

    dispatcher      what each message from a client does, and what is sent back. Replay is `attach`
    cache           a log of outputs for each request, and a cursor in it for each reader
    peer            one client: its cursors, and what its next status has to say
    leases          which clients have a place
    request_queue   the requests that wait for the engine
    breaker         whether the engine fails all that it is given
"""
