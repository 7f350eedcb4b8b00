"""A handler collects the whole reply before it writes, and never says that its caller has gone."""

import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

tokens = []
is_finished = threading.Event()


def generate():
    tokens.clear()
    for _ in range(10):
        time.sleep(0.1)
        tokens.append("token ")
    return "".join(tokens)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = generate()
        try:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())
        except ConnectionError:
            pass
        is_finished.set()

    def log_message(self, *arguments):
        pass


def call():
    is_finished.clear()
    connection = socket.create_connection(server.server_address)
    connection.sendall(b"POST /v1/completions HTTP/1.0\r\n\r\n")
    return connection


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()

began = time.monotonic()
with call() as patient:
    patient.recv(1)
    print(f"A token takes 0.1 s. The first byte came after {time.monotonic() - began:.1f} s.")
    is_finished.wait()

call().close()
is_finished.wait()
print(f"The next caller hung up at once. The model made {len(tokens)} tokens for nobody.")
