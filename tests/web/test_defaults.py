"""With no flags, the endpoint gives no wrong answer and leaks nothing."""

import gc
import json
import weakref

import pytest

import fdcomm
from fdcomm.messages import short_id

from ..engines import shout
from ..support import PATIENCE, in_background, raw_post, running, wait_until
from .rig import CHAT, HI, NEVER, Raw, endpoint, refusal
from .tooling import CHAT_TOOLS, served

COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
RESPONSES = "/v1/responses"
PROMPTS = {COMPLETIONS: {"prompt": "p"}, CHAT: {"messages": HI}, RESPONSES: {"input": "p"}}


def message_of(answer):
    return answer[1]["error"]["message"]


# The rule for options


@pytest.fixture
def loop(ipc):
    """An endpoint in front of a bare `server`, which checks nothing."""
    with fdcomm.Server(ipc) as server, endpoint(ipc) as web:
        web.server = server
        yield web


def test_a_loop_of_the_users_own_gets_nothing_that_it_has_not_declared(loop):
    for path, body, param, capability in [
        (COMPLETIONS, {"prompt": "p", "top_k": 5}, "top_k", "top_k"),
        (COMPLETIONS, {"prompt": "p", "suffix": {"min_tokens": 5}}, "min_tokens", "min_tokens"),
        (COMPLETIONS, {"prompt": "p", "logprobs": 0}, "logprobs", "logprobs"),
        (COMPLETIONS, {"prompt": [5, 6]}, "prompt", "token_ids"),
        (CHAT, {"prompt_token_ids": [5, 6]}, "messages", "token_ids"),
        (CHAT, {"messages": HI, "ignore_eos": True}, "ignore_eos", "ignore_eos"),
        (CHAT, {"messages": HI, "tools": CHAT_TOOLS}, "tools", "tools"),
        (EMBEDDINGS, {"input": "p"}, "input", "embeddings"),
        (RESPONSES, {"input": "p", "text": {"format": {"type": "json_object"}}}, "text.format", ""),
    ]:
        answer = loop.call("POST", path, body)
        assert refusal(answer)[:2] == (400, param), body
        assert f"add '{capability}" in message_of(answer)
    assert "max_tokens" in message_of(loop.complete(prompt="p", max_token=5))
    assert loop.server.receive(0) is None


def test_the_first_call_waits_to_hear_what_the_engine_declares(loop):
    loop.server.report(capabilities=["top_k", "token_ids"])
    body = {"prompt_token_ids": [5, 6], "top_k": 5, "user": "u", "store": True, "min_p": 0}
    answer = in_background(loop.complete, **body)
    request = loop.server.receive(PATIENCE)
    assert (request.prompt_token_ids, request.options) == ([5, 6], {"top_k": 5, "user": "u"})
    loop.server.send([fdcomm.Output(request.id, "a", finish_reason="stop")])
    assert answer.result(PATIENCE)[0] == 200


def test_an_option_without_an_engine_is_a_503(ipc):
    with endpoint(ipc, client_limits={"connect_timeout": 0.05}) as web:
        assert web.complete(prompt="p", top_k=5)[0] == 503


def test_a_template_that_the_engine_would_ignore_is_refused_by_its_flag(ipc):
    with running(shout, ipc), endpoint(ipc, chat_template="{{ messages }}") as web:
        answer = web.call("POST", CHAT, {"messages": HI})
        assert refusal(answer)[:2] == (400, "chat_template")
        assert "--chat-template" in message_of(answer)
        assert web.complete(prompt="p")[0] == 200


def test_what_stock_clients_send_unasked_passes_on_every_route():
    def one_line(request):
        return fdcomm.Output("", embedding=[1.0]) if request.embed else "hello"

    one_line.capabilities = ["embeddings"]
    labels = {"model": "gpt-4o", "user": "u"}
    hints = {
        "store": False,
        "metadata": {"a": "b"},
        "service_tier": "auto",
        "prompt_cache_key": "k",
    }
    no_tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False}
    neutral = {"frequency_penalty": 0, "logit_bias": {}, "n": 1, "best_of": 1, "logprobs": None}
    calls = {
        COMPLETIONS: {"prompt": ["p"], **neutral},
        CHAT: {"messages": HI, "verbosity": "low", "reasoning_effort": "none", **hints, **no_tools},
        EMBEDDINGS: {"input": ["p"], "encoding_format": "base64", "dimensions": None},
        RESPONSES: {
            "input": "p",
            "include": [],
            "text": {"verbosity": "low", "format": {"type": "text"}},
            "reasoning": {"effort": "none", "summary": "auto"},
            **hints,
            **no_tools,
        },
    }
    with served(one_line) as web:
        for path, body in calls.items():
            status, reply = web.call("POST", path, {**labels, **body})
            assert status == 200, reply
            assert reply["model"] == "default"  # and not the name that was asked for


# Fields


def test_a_completion_obeys_max_completion_tokens(web):
    assert web.complete(prompt="p", max_completion_tokens=40)[1]["usage"]["completion_tokens"] == 40


@pytest.mark.parametrize(
    ("seed", "seeds"),
    [
        (7, [7, 8, 9]),
        (-1, [None, None, None]),
        (-2, [-2, 2**64 - 1, 0]),
        (2**64 - 1, [2**64 - 1, 0, 1]),
    ],
)
def test_each_sample_has_a_seed_of_its_own_and_minus_one_is_random(web, scripted, seed, seeds):
    assert web.complete(prompt=["a", "b"], n=3, seed=seed, max_tokens=1)[0] == 200
    assert [request.seed for request in scripted.seen] == seeds * 2


def test_the_choices_of_a_call_are_one_group(web, scripted):
    call_id = web.complete(prompt=["a", "b"], max_tokens=1)[1]["id"]
    web.complete(prompt="a", max_tokens=1)
    assert [request.group for request in scripted.seen] == [call_id, call_id, None]


def test_asking_an_embedder_for_text_is_an_error_that_says_so():
    def embedder(request):
        return fdcomm.Output("", embedding=[1.0])

    embedder.capabilities = ["embeddings"]
    with served(embedder) as web:
        for path, body in PROMPTS.items():
            for stream in (False, True):
                answer = web.call("POST", path, {**body, "stream": stream})
                assert answer[0] == 400
                assert "/v1/embeddings" in message_of(answer)


def test_a_loop_that_ignores_echo_has_its_text_echoed_and_its_token_ids_refused(loop):
    def echo(prompt):
        answer = in_background(loop.complete, prompt=prompt, echo=True)
        request = loop.server.receive(PATIENCE)
        loop.server.send([fdcomm.Output(request.id, "a", finish_reason="stop")])
        return answer.result(PATIENCE)

    loop.server.report(capabilities=["token_ids"])
    assert echo("p")[1]["choices"][0]["text"] == "pa"
    assert "ignored echo" in message_of(echo([5]))


# Limits


def test_a_limit_that_only_the_wrong_class_has_is_an_error_that_says_who_takes_it(ipc):
    to_the_client = pytest.raises(fdcomm.ConfigError, match=r"total_timeout=0\.2 to the Client")
    with fdcomm.Client(ipc) as client, to_the_client:
        fdcomm.Pipeline(client, total_timeout=0.2)
    to_the_pipeline = pytest.raises(fdcomm.ConfigError, match="max_concurrency=2 to the Pipeline")
    with fdcomm.Client(ipc, max_concurrency=2) as client, to_the_pipeline:
        fdcomm.Pipeline(client)


def test_one_set_of_limits_serves_both(ipc):
    limits = {"total_timeout": 0.2, "max_concurrency": 2, "result_ttl": 5}
    with fdcomm.Client(ipc, window=8, **limits) as client:
        assert fdcomm.Pipeline(client, **limits).limits.max_concurrency == 2


# Leaks


def test_the_text_of_an_engines_exception_goes_to_the_log_and_to_no_caller(caplog):
    def leaky(request):
        yield "a"
        raise ValueError("hunter2")

    def fetch(method, path, body=None):
        with web.open(method, path, body) as response:
            return response.headers["X-Request-Id"], response.read().decode()

    with served(leaky) as web:
        told = []
        for path, body in PROMPTS.items():
            told += [fetch("POST", path, {**body, "stream": stream}) for stream in (False, True)]
        told.append(fetch("POST", CHAT, {"messages": HI, "stream": True, "resumable": True}))
        told.append(fetch("GET", f"/v1/streams/{told[-1][0]}"))
        told.append(fetch("POST", RESPONSES, {"input": "p", "stream": True, "background": True}))
        path = f"{RESPONSES}/{told[-1][0]}"
        told += [fetch("GET", path), fetch("GET", path + "?stream=true")]
        told.append(fetch("POST", path + "/cancel"))
    for call_id, text in told:
        assert f"the call {call_id} failed with ValueError" in text
        assert "hunter2" not in text
    assert "hunter2" in caplog.text


@pytest.mark.parametrize(
    ("kind", "status", "code"),
    [(fdcomm.Overloaded, 429, "overloaded"), (fdcomm.Timeout, 504, "timeout")],
)
def test_an_error_of_ours_that_an_engine_raises_keeps_only_its_status(caplog, kind, status, code):
    def leaky(request):
        raise kind("hunter2")

    with served(leaky) as web:
        answer = web.complete(prompt="p")
    assert refusal(answer) == (status, None, code)
    assert "hunter2" not in message_of(answer)
    assert "hunter2" in caplog.text


def test_the_endpoint_logs_the_error_of_a_loop_that_logs_nothing(loop, caplog):
    answer = in_background(loop.complete, prompt="p")
    request = loop.server.receive(PATIENCE)
    error = fdcomm.EngineError("hunter2\nforged", param="hunter2")
    loop.server.send([fdcomm.Output(request.id, error=error)])
    assert refusal(answer.result(PATIENCE)) == (500, None, "internal_error")
    assert "hunter2" not in json.dumps(answer.result())
    assert f"{short_id(request.id[:-2])} failed: 'hunter2\\nforged'" in caplog.text


class Marker(dict):
    """A plain dict can't be weakly referred to."""


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PROMPTS)
def test_a_call_that_waits_for_outputs_keeps_neither_its_body_nor_its_requests(start, path, stream):
    watched = []

    class Watching(fdcomm.Pipeline):
        def handle(self, route, body, connected, **keywords):
            body["prediction"] = Marker()
            watched.extend(weakref.ref(each) for each in body.values() if type(each) is Marker)
            return super().handle(route, body, connected, **keywords)

        def submit(self, reply, requests):
            watched.extend(weakref.ref(request) for request in requests)
            super().submit(reply, requests)

    web = start(Watching)
    gc.disable()
    try:
        with Raw(web, raw_post({**PROMPTS[path], "stream": stream, "script": [NEVER]}, path)):
            wait_until(lambda: [ref() for ref in watched] == [None, None])
            web.pipeline.client.close()
    finally:
        gc.enable()


def test_nor_does_a_call_that_was_turned_away(start):
    watched = []

    class Full(fdcomm.Pipeline):
        def validate(self, call, body):
            requests = super().validate(call, body)
            watched.append(weakref.ref(requests[0]))
            return requests

        def admit(self, reply, connected):
            raise fdcomm.Overloaded("full")

    web = start(Full)
    gc.disable()
    try:
        assert web.complete(prompt="p")[0] == 429
        assert watched[0]() is None
    finally:
        gc.enable()


def test_an_open_response_keeps_no_long_instructions_but_the_engine_gets_them(web, scripted):
    body = {"input": "p", "instructions": "x" * 70_000, "max_output_tokens": 1}
    assert web.call("POST", RESPONSES, body)[1]["instructions"] is None
    assert scripted.seen[0].messages[0]["content"] == body["instructions"]
