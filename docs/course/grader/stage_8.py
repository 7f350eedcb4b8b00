"""HTTP."""

import io
import json
import types

from . import real
from .checking import Failure, check, expect, require
from .fakes import Guarded
from .rigs import ClientRig


class Incoming(io.BytesIO):
    """A caller that has sent its call and keeps the connection open for the reply."""

    def read(self, size=-1):
        left = len(self.getvalue()) - self.tell()
        require(
            size is not None and 0 <= size <= left,
            "a read of just the body's length",
            "a read beyond it, which would wait for ever",
        )
        return super().read(size)


class Call:
    """One HTTP call. It plays the connection, and the Client behind the handler."""

    def __init__(self, minifd, outputs, hang_up_after=None):
        self.minifd = minifd
        self.outputs = list(outputs)
        self.hang_up_after = hang_up_after  # this many events
        self.written = b""
        self.events_at_reads = []
        self.requests = []
        self.closes = 0

    def post(self, body, path="/v1/completions"):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n"
        self.incoming = Incoming(head.encode() + data)
        self.minifd.Handler.log_message = lambda *arguments: None
        self.minifd.Handler(self, ("127.0.0.1", 0), types.SimpleNamespace(client=self))
        return self

    # As the connection

    def settimeout(self, seconds):
        pass

    def makefile(self, *arguments):
        return self.incoming

    def sendall(self, data):
        if self.event_count() == self.hang_up_after:
            raise BrokenPipeError("the caller has hung up")
        self.written += bytes(data)

    # As the Client

    def generate(self, request):
        self.requests.append(request)
        return "the stream"

    def read(self, stream):
        require(self.outputs, "no read after the last output", "one, which would wait for ever")
        self.events_at_reads.append(self.event_count())
        output = self.outputs.pop(0)
        if isinstance(output, Exception):
            raise output
        return output

    def close(self, stream):
        self.closes += 1

    # What the caller saw

    def event_count(self):
        return self.body().count(b"\n\n")

    def statuses(self):
        return [int(reply[:3]) for reply in self.written.split(b"HTTP/1.0 ")[1:]]

    def head(self):
        return self.written.partition(b"\r\n\r\n")[0].decode()

    def body(self):
        return self.written.partition(b"\r\n\r\n")[2]

    def events(self):
        *events, rest = self.body().decode().split("\n\n")
        is_framed = not rest and all(event.startswith("data: ") for event in events)
        require(is_framed, r"each event is b'data: ...\n\n'", f"{self.body()!r:.300}")
        data = [event[len("data: ") :] for event in events]
        return [each if each == "[DONE]" else json.loads(each) for each in data]


def three_outputs(minifd):
    return [minifd.Output("A "), minifd.Output("B\n\n"), minifd.Output("C", "stop")]


@check("closing-a-stream")
def closing(minifd):
    """close forgets the stream and sends a drop, even if the stream has failed already."""
    rig = ClientRig(minifd)
    stream = rig.open()
    rig.client.streams = Guarded("self.streams", rig.lock, rig.client.streams)
    for _ in range(2):
        rig.client.close(stream)
        expect("the number of open streams", len(rig.client.streams), 0)
        sent = [(message["type"], message.get("drop")) for message in rig.messages()]
        expect("the messages sent", sent, [("drop", [stream.key])])
    rig.lock.must_be_free("when close returns")


@check("the-handler")
def whole_reply(minifd):
    """do_POST answers a call that isn't streamed."""
    call = Call(minifd, three_outputs(minifd)).post({"prompt": "a b c", "max_tokens": 5})
    expect("the requests made", call.requests, [{"prompt": "a b c", "max_tokens": 5}])
    expect("the status", call.statuses(), [200])
    expect("the text", json.loads(call.body())["choices"][0]["text"], "A B\n\nC")
    expect("how often the stream is closed", call.closes, 1)


@check("the-handler")
def bad_calls(minifd):
    """A bad call gets one error reply, and never reaches the engine."""
    cases = [
        ("/v1/other", b'{"prompt": "a"}', 404),
        ("/v1/completions", b"not JSON", 400),
        ("/v1/completions", b'{"prompt": 5}', 400),
        ("/v1/completions", b"", 400),
    ]
    for path, body, status in cases:
        call = Call(minifd, three_outputs(minifd)).post(body, path)
        expect(f"the status for {body} at {path}", call.statuses(), [status])
        expect("the requests made", call.requests, [])


@check("server-sent-events")
def streaming(minifd):
    """Each output leaves as an event before the next is waited for."""
    outputs = three_outputs(minifd)
    call = Call(minifd, outputs).post({"prompt": "a b c", "stream": True})
    expect("the status", call.statuses(), [200])
    is_typed = "content-type: text/event-stream" in call.head().lower()
    require(is_typed, "the header Content-Type: text/event-stream", repr(call.head()))
    bodies = [minifd.completion(output.text, output) for output in outputs]
    expect("the events", call.events(), [*bodies, "[DONE]"])
    expect("the events already written at each of three reads", call.events_at_reads, [0, 1, 2])
    expect("how often the stream is closed", call.closes, 1)


@check("server-sent-events")
def failing_stream(minifd):
    """An error ends a stream too."""
    error = {"type": "Unavailable", "message": "the engine is silent"}
    outputs = [minifd.Output("A "), minifd.Output("", error=error)]
    call = Call(minifd, outputs).post({"prompt": "a b", "stream": True})
    expect("the events after the first", call.events()[1:], [{"error": error}, "[DONE]"])


@check("a-caller-who-hangs-up")
def hanging_up(minifd):
    """A hang-up closes the stream at once, with no traceback."""
    call = Call(minifd, three_outputs(minifd), hang_up_after=1)
    call.post({"prompt": "a b c", "stream": True})
    expect("how often the stream is closed", call.closes, 1)
    expect("the outputs left unread, when the second event couldn't leave", len(call.outputs), 1)


@check("a-caller-who-hangs-up")
def other_exception(minifd):
    """Any other exception closes the stream too, and is not hidden."""
    call = Call(minifd, [ZeroDivisionError("a bug")])
    try:
        call.post({"prompt": "a", "stream": True})
    except ZeroDivisionError:
        expect("how often the stream is closed", call.closes, 1)
    else:
        raise Failure("a ZeroDivisionError from read leaves do_POST", "it was swallowed")


@check("plug-it-in", seconds=300)
def engine_with_real_client(minifd):
    """Your engine serves the real fdcomm client in each mode, late attaches included."""
    for mode in real.MODES:
        real.try_engine(minifd.__file__, mode)


@check("plug-it-in", seconds=300)
def endpoint_with_real_engine(minifd):
    """Your endpoint serves the real fdcomm engine in each mode."""
    for mode in real.MODES:
        real.try_endpoint(minifd.__file__, mode)
