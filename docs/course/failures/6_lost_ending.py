"""A TCP connection breaks with the last token inside it, and ZeroMQ connects again."""

import contextlib
import select
import socket
import threading

import zmq


def cable(listener, engine_port):
    """Stand for the network: carry bytes both ways, and break on seeing "three"."""
    while True:
        near, _ = listener.accept()
        engine_address = ("127.0.0.1", engine_port)
        with contextlib.suppress(OSError), near, socket.create_connection(engine_address) as far:
            carry(near, far)


def carry(near, far):
    while True:
        readable, _, _ = select.select([near, far], [], [])
        for source in readable:
            data = source.recv(65536)
            if not data or b"three" in data:
                return
            destination = far if source is near else near
            destination.sendall(data)


context = zmq.Context()
engine = context.socket(zmq.PUSH)
engine_port = engine.bind_to_random_port("tcp://127.0.0.1")
listener = socket.create_server(("127.0.0.1", 0))
threading.Thread(target=cable, args=[listener, engine_port], daemon=True).start()
client = context.socket(zmq.PULL)
client.connect(f"tcp://127.0.0.1:{listener.getsockname()[1]}")

for word in ("one", "two"):
    engine.send_string(word)
    print(f"The engine sent {word!r}. The client got {client.recv_string()!r}.")

handshakes = engine.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
engine.send_string("three")
print("The engine sent 'three', with no error.")
handshakes.recv_multipart()  # wait until ZeroMQ has connected again
engine.send_string("another reply")
print(f"The client had no error either. The next thing that it gets is {client.recv_string()!r}.")
engine.disable_monitor()
context.destroy(linger=0)
