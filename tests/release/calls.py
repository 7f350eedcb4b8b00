"""HTTP calls to whichever fdcomm is imported, and what comes back."""

import contextlib
import json
import re

import fdcomm
import fdcomm.splitwise

from ..support import events, running, serving

KEY = {"Authorization": "Bearer key"}
HEADERS = ["Content-Type", "Allow", "X-Accel-Buffering", "Transfer-Encoding"]
VARYING_HEADERS = ["X-Request-Id", "Retry-After"]
VARYING_FIELDS = ["created", "arrival_time", "message"]  # only their types are kept

PROMPT = {"prompt": "one two three"}
CHAT = {"messages": [{"role": "user", "content": "one two"}], "max_tokens": 2}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
COMPLETIONS = "POST /v1/completions"
CHATS = "POST /v1/chat/completions"
EMBEDDINGS = "POST /v1/embeddings"

CALLS = {
    "completion": (COMPLETIONS, PROMPT),
    "default max_tokens": (COMPLETIONS, {"prompt": "word " * 20}),
    "choices": (COMPLETIONS, {"prompt": ["a b", "c"], "n": 2, "model": "tiny"}),
    "prompt of ids": (COMPLETIONS, {"prompt": [5, 6], "return_token_ids": True}),
    "older spelling": (COMPLETIONS, {**PROMPT, "suffix": {"training": True}}),
    "echo and logprobs": (COMPLETIONS, {**PROMPT, "echo": True, "logprobs": 1}),
    "stop": (COMPLETIONS, {**PROMPT, "stop": "TWO"}),
    "reasoning": (COMPLETIONS, {**PROMPT, "reasoning_effort": "low"}),
    "what the engine gets": (
        COMPLETIONS,
        {"prompt": "tell", "seed": 7, "top_p": 0.5, "user": "me", "top_k": 3, "own": [1]},
    ),
    "stream": (COMPLETIONS, {**PROMPT, **STREAM, "logprobs": 1, "return_token_ids": True}),
    "merged stream": (COMPLETIONS, {"prompt": "a", **STREAM, "max_streaming_response_tokens": 4}),
    "chat": (CHATS, {**CHAT, "logprobs": True, "top_logprobs": 1, "return_token_ids": True}),
    "chat with reasoning": (CHATS, {**CHAT, "reasoning_effort": "low", "tools": []}),
    "chat stream": (CHATS, {**CHAT, **STREAM, "logprobs": True, "reasoning_effort": "low"}),
    "embeddings": (EMBEDDINGS, {"input": ["a b", "c"]}),
    "base64 embeddings": (EMBEDDINGS, {"input": [1, 2], "encoding_format": "base64"}),
    "models": ("GET /v1/models/?query", None),
    "health": ("GET /health", None),
    "not json": (COMPLETIONS, b"{"),
    "bad value": (COMPLETIONS, {**PROMPT, "n": 0}),
    "no capability": (COMPLETIONS, {**PROMPT, "min_p": 0.5}),
    "own template": (CHATS, {**CHAT, "chat_template": "{{ x }}"}),
    "unknown model": (COMPLETIONS, {**PROMPT, "model": "other"}),
    "unknown route": ("GET /v1/nothing", None),
    "unknown stream": ("GET /v1/streams/cmpl-" + "0" * 32, None),
    "wrong method": ("GET /v1/completions", None),
    "too large": (COMPLETIONS, {"prompt": "x" * 5000}),
    "engine's refusal": (COMPLETIONS, {"prompt": "refuse", "stream": True}),
    "engine's failure": (COMPLETIONS, {"prompt": "fail"}),
    "failure in a stream": (COMPLETIONS, {"prompt": "one fail", "stream": True}),
}


class Shouter(fdcomm.Engine):
    """Says the prompt's words in capitals, with every part that an output can have."""

    capabilities = ("logprobs", "embeddings", "top_k")

    def __init__(self):
        self.outputs = {}

    def add(self, request):
        words = request.prompt.split() or [str(token) for token in request.prompt_token_ids]
        if words == ["refuse"]:
            raise fdcomm.InvalidRequest("too long", "prompt", "context_length_exceeded")
        if words == ["tell"]:
            options = sorted(request.options.items())
            words = [f"{request.seed} {request.temperature} {request.top_p} {options}"]
        self.outputs[request.id] = self.answer(request, words)
        prompt = {"text": " ".join(words), "token_ids": [len(word) for word in words]}
        if request.echo and request.logprobs is not None:
            prompt["logprobs"] = [score(word) for word in words]
        return prompt

    def step(self):
        return [next(outputs) for outputs in self.outputs.values()]

    def remove(self, request_id):
        del self.outputs[request_id]

    def answer(self, request, words):
        if request.embed:
            yield fdcomm.Output(request.id, embedding=[0.5, -1.0], finish_reason="stop")
        for number, word in enumerate(words, 1):
            output = fdcomm.Output(request.id, word.upper() + " ", [number])
            if request.logprobs is not None:
                output.logprobs = [score(output.text)]
            if "reasoning_effort" in request.options:
                output.reasoning = "hm "
            if word == "fail":
                output = fdcomm.Output(request.id, error=fdcomm.EngineError("it failed"))
            elif number == len(words):
                output.finish_reason = "stop"
            yield output


def score(token):
    return {"token": token, "logprob": -0.5, "top": [[token, -0.5]]}


def steady(value):
    """The value without what differs from one run to the next."""
    if isinstance(value, list):
        return [steady(item) for item in value]
    if isinstance(value, str):
        return re.sub("[0-9a-f]{32}", "HEX", value)
    if not isinstance(value, dict):
        return value
    kept = {}
    for name, item in value.items():
        if name in VARYING_FIELDS and not isinstance(item, dict):
            kept[name] = type(item).__name__
        else:
            kept[name] = steady(item)
    return kept


def call(http, route, body=None, headers=KEY):
    method, path = route.split()
    with http.open(method, path, body, headers) as response:
        shown = {name: response.headers[name] for name in HEADERS if name in response.headers}
        shown.update({name: "present" for name in VARYING_HEADERS if name in response.headers})
        if "event-stream" in response.headers["Content-Type"]:
            content = [{"id": event_id, "data": data} for event_id, data in events(response)]
        else:
            content = json.loads(response.read())
        return {"status": response.status, "headers": shown, "body": content}


@contextlib.contextmanager
def endpoint(address):
    with running(Shouter(), address), fdcomm.Client(address) as client:
        pipeline = fdcomm.Pipeline(client, model="tiny", body_bytes=4096)
        with serving(pipeline, api_key="key") as http:
            yield http


def make_calls(http):
    replies = {name: call(http, route, body) for name, (route, body) in CALLS.items()}
    replies["no key"] = call(http, COMPLETIONS, PROMPT, {})
    replies["resumable"] = call(http, COMPLETIONS, {**PROMPT, "stream": True, "resumable": True})
    first_event = replies["resumable"]["body"][0]
    path = "/v1/streams/" + first_event["data"]["id"]
    headers = {**KEY, "Last-Event-ID": first_event["id"]}
    replies["resumed"] = call(http, f"GET {path}", None, headers)
    replies["deleted"] = call(http, f"DELETE {path}")
    replies["resumed after deletion"] = call(http, f"GET {path}")
    return steady(replies)


def scrape(http):
    """Each metric's type, and the names of its labels."""
    with http.open("GET", "/metrics") as response:
        text = response.read().decode()
    metrics = {}
    for name, kind in re.findall(r"^# TYPE (\S+) (\S+)$", text, re.MULTILINE):
        samples = re.findall(rf"^{name}(?:_bucket)?\{{(.*)\}}", text, re.MULTILINE)
        labels = re.findall(r'(\w+)="', " ".join(samples))
        metrics[name] = {"type": kind, "labels": sorted(set(labels))}
    return metrics


def node_metrics(address):
    with fdcomm.splitwise.Connector(address, print) as connector:
        return {name: value for name, value in connector.metrics().items() if "_node_" in name}
