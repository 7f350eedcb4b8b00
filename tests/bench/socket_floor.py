"""The floor for paced streams: bytes made in advance, and one `send` per token on plain sockets.

One thread, no engine, no ZeroMQ and no checks. It costs the kernel's share, as every server must.
"""

import argparse
import re
import selectors
import socket
import time

from .work import WORDS

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
EVENT = (
    'data: {"id":"cmpl-00000000000000000000000000000000","object":"text_completion",'
    '"created":1700000000,"model":"default",'
    '"choices":[{"index":0,"text":"%s","logprobs":null,"finish_reason":null}]}\n\n'
)


def chunk(text):
    return b"%x\r\n%s\r\n" % (len(text), text.encode())


EVENTS = [chunk(EVENT % word) for word in WORDS]
END = chunk("data: [DONE]\n\n") + chunk("")


def serve(port, step_seconds):
    listener = socket.create_server(("127.0.0.1", port), backlog=4096)
    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)
    streams = {}
    due = 0.0
    while True:
        for key, _ in selector.select(max(due - time.monotonic(), 0) if streams else None):
            sock = key.fileobj
            if sock is listener:
                sock = listener.accept()[0]
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(sock, selectors.EVENT_READ)
            elif not (
                request := sock.recv(65536)
            ):  # the load generator's requests fit in one segment
                selector.unregister(sock)
                streams.pop(sock, None)
                sock.close()
            elif found := re.search(rb'"max_tokens": (\d+)', request):
                sock.sendall(HEAD)
                streams[sock] = iter(EVENTS[: int(found[1])])
            else:
                sock.sendall(HEAD + END)
        if time.monotonic() >= due:
            due = time.monotonic() + step_seconds
            for sock, events in list(streams.items()):
                data = next(events, END)
                sock.sendall(data)
                if data is END:
                    del streams[sock]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Constant bytes on 127.0.0.1.")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--step-ms", type=float, required=True)
    args = parser.parse_args()
    serve(args.port, args.step_ms / 1000)
