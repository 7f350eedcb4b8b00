"""The engine waits until each send is taken, and one of its two readers stops reading."""

import itertools

import zmq

context = zmq.Context()
context.sndhwm = 4  # queues hold 1,000 messages by default, which only puts the trouble off
context.rcvhwm = 4
engine = context.socket(zmq.ROUTER)
engine.setsockopt(zmq.ROUTER_MANDATORY, 1)  # lose nothing: wait for room
engine.setsockopt(zmq.SNDTIMEO, 1000)  # so that this script ends
engine.bind("inproc://results")
clients = {}
for name in (b"fast", b"slow"):
    clients[name] = context.socket(zmq.DEALER)
    clients[name].setsockopt(zmq.IDENTITY, name)
    clients[name].connect("inproc://results")
    clients[name].send(b"hello")
    engine.recv_multipart()  # now the ROUTER knows this name

for step in itertools.count(1):
    engine.send_multipart([b"fast", b"token"])
    clients[b"fast"].recv()
    try:
        engine.send_multipart([b"slow", b"token"])
    except zmq.Again:
        print(f"In step {step}, the send to the slow reader has blocked for a whole second.")
        print(f"The fast reader has read all {step} of its tokens, and will get no more.")
        break
context.destroy(linger=0)
