"""One thread can't both wait and work. Two threads can't share a socket without a lock."""

import threading
import time

import zmq

context = zmq.Context()


def one_thread():
    requests = context.socket(zmq.PULL)
    requests.bind("inproc://requests")
    caller = context.socket(zmq.PUSH)
    caller.connect("inproc://requests")
    caller.send(b"Alice's request")
    bob = threading.Timer(1.0, caller.send, [b"Bob's request"])
    began = time.monotonic()
    bob.start()

    for token in ("first", "second"):
        request = requests.recv_string()  # the engine looks for new work before each step
        print(f"  {time.monotonic() - began:.1f} s: got {request}, made Alice's {token} token")
    bob.join()
    caller.close()
    requests.close()


def two_threads():
    router = context.socket(zmq.ROUTER)
    router.bind("inproc://results")
    clients = {}
    for name in ("Alice", "Bob"):
        clients[name] = context.socket(zmq.DEALER)
        clients[name].setsockopt(zmq.IDENTITY, name.encode())
        clients[name].connect("inproc://results")
        clients[name].send(b"hello")
        router.recv_multipart()  # now the ROUTER knows this name

    # send_multipart is one send for each frame. Here a thread cuts in between the two.
    other = threading.Thread(target=router.send_multipart, args=[[b"Bob", b"Bob's secret"]])
    router.send(b"Alice", zmq.SNDMORE)
    other.start()
    other.join()
    router.send(b"Alice's token")

    for name, client in clients.items():
        print(f"  {name} receives {client.recv_multipart() if client.poll(100) else 'nothing'}")
        client.close()
    router.close(linger=0)


print("One thread:")
one_thread()
print("Two threads, no lock:")
two_threads()
