"""Short exchanges between a Client and a Server of whichever fdcomm is imported."""

import contextlib
import dataclasses
import threading

import fdcomm
from fdcomm import Output

EVERY_FIELD = {
    "prompt_token_ids": [1, 2],
    "messages": [{"role": "user", "content": "привет 🌍"}],
    "max_tokens": 3,
    "temperature": 0.5,
    "top_p": 0.9,
    "seed": 7,
    "stop": ["x"],
    "logprobs": 1,
    "echo": True,
    "embed": True,
    "handoff": {"role": "decode"},
}
OPTIONS = {"top_k": 3, "headers": {"a": "b"}, "said": [1]}


def answer(request):
    if request.prompt == "fail":
        error = fdcomm.InvalidRequest("too long", "prompt", "context_length_exceeded")
        return [Output(request.id, "so far", [1]), Output(request.id, error=error)]
    if request.prompt == "tell":
        fields = {name: getattr(request, name) for name in [*EVERY_FIELD, "options"]}
        return [Output(request.id, finish_reason="stop", extra=fields)]
    scores = [{"token": "é", "logprob": -0.5, "top": [["é", -0.5]]}]
    return [
        Output(request.id, "one ", [1], prompt={"text": "hi", "token_ids": [9]}),
        Output(request.id, 'два "\n🌍', [2, 3]),
        Output(request.id, "é", [4], logprobs=scores, reasoning="hm"),
        Output(request.id, embedding=[0.5], extra={"own": [None]}),
        Output(
            request.id, finish_reason="length", usage={"prompt_tokens": 1, "completion_tokens": 4}
        ),
    ]


@contextlib.contextmanager
def answering(address, mode):
    def loop():
        with contextlib.suppress(fdcomm.Closed):
            while True:
                server.send(answer(server.receive()))

    with fdcomm.Server(address, mode) as server:
        server.register("add", lambda left, right: {"sum": left + right})
        thread = threading.Thread(target=loop, daemon=True)
        thread.start()
        yield server
    thread.join()


def read(stream):
    seen = []
    try:
        with stream:
            for output in stream:
                seen.append(dataclasses.asdict(output))
    except fdcomm.Error as error:
        seen.append([type(error).__name__, error.message, error.param, error.code])
    return seen


def every_part(client):
    return read(client.generate("hi", id="parts"))


def every_field(client):
    return read(client.generate("tell", id="fields", **EVERY_FIELD, **OPTIONS))


def failure(client):
    return read(client.generate("fail", id="failure"))


def kept(client):
    return read(client.generate("hi", id="kept", resumable=True, meta={"by": "me"}))


def replay(client):
    """Reads what `kept` left in the cache."""
    stream = client.attach("kept", 2)
    return [stream.meta, read(stream)]


def command(client):
    return client.control("add", left=1, right=2)


def abort(client):
    return client.abort("kept")


def unknown(client):
    try:
        client.attach("never").wait()
    except fdcomm.Error as error:
        return type(error).__name__


EXCHANGES = [every_part, every_field, failure, kept, replay, command, abort, unknown]
