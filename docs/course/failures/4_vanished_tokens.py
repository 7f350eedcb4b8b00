"""The engine sends each token as it is made, and the reader connects a moment too late."""

import zmq

context = zmq.Context()
engine = context.socket(zmq.ROUTER)
engine.bind("inproc://results")


def send(words):
    for word in words:
        engine.send_multipart([b"alice", word.encode()])
    print(f"The engine sent: {' '.join(words)}")


send(["Do", "not"])

alice = context.socket(zmq.DEALER)
alice.setsockopt(zmq.IDENTITY, b"alice")
alice.connect("inproc://results")
alice.send(b"hello")
engine.recv_multipart()  # now the ROUTER knows her name
print("Alice connects.")

send(["press", "the", "button"])

words = []
while alice.poll(100):
    words.append(alice.recv_string())
print(f"Alice reads: {' '.join(words)}")
context.destroy(linger=0)
