"""Walks the table of fields over HTTP: each is obeyed, reaches the engine, or is refused."""

import json
import runpy

import pytest

import fdcomm
from fdcomm import fields
from fdcomm.engine.ngram import END, NgramEngine
from fdcomm.fields import FIELDS

from ..support import ROOT, running, text_of, until_error
from .rig import CHAT, over_http

COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
HI = [{"role": "user", "content": "hi"}]
BODIES = {COMPLETIONS: {"prompt": "the"}, CHAT: {"messages": HI}, EMBEDDINGS: {"input": "the"}}
CORPUS = "the cat sat on the mat and the dog sat on the cat and the rat ran to the hat"
TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": {"type": "object"}}}]

# For each honoured field: a route, the rest of the body, and a value that changes the reply.
EFFECTS = {
    "model": (COMPLETIONS, {}, "mine"),
    "prompt": (COMPLETIONS, {}, "sat on"),
    "prompt_token_ids": (CHAT, {}, [END + 2]),
    "messages": (CHAT, {}, HI * 2),
    "input": (EMBEDDINGS, {}, "cat"),
    "n": (COMPLETIONS, {}, 2),
    "temperature": (COMPLETIONS, {}, 0),
    "top_p": (COMPLETIONS, {}, 0.01),
    "seed": (COMPLETIONS, {}, 2),
    "max_tokens": (COMPLETIONS, {}, 1),
    "max_completion_tokens": (CHAT, {}, 1),
    "stop": (COMPLETIONS, {}, "at"),
    "echo": (COMPLETIONS, {}, True),
    "logprobs": (COMPLETIONS, {}, 1),
    "top_logprobs": (CHAT, {"logprobs": True}, 2),
    "return_token_ids": (COMPLETIONS, {}, True),
    "stream": (COMPLETIONS, {}, True),
    "stream_options": (COMPLETIONS, {"stream": True}, {"include_usage": True}),
    "max_streaming_response_tokens": (COMPLETIONS, {"stream": True}, 4),
    "encoding_format": (EMBEDDINGS, {}, "base64"),
}
# For the other fields, a value that asks for something. Where any will do, it is 2.
VALUES = {
    "tools": TOOLS,
    "tool_choice": "required",
    "suffix": "end",
    "chat_template": "{{ messages }}",
    "chat_template_kwargs": {"mood": "calm"},
    "add_generation_prompt": False,
    "continue_final_message": True,
    "ignore_eos": True,
}
ROUTES = dict.fromkeys(["dimensions", "normalize", "embed_dtype", "endianness"], EMBEDDINGS)
# OpenAI's fields that leave the answer as it is
WITHOUT_EFFECT = {
    "user",
    "safety_identifier",
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
}


def named(*rules):
    # Any value of parallel_tool_calls is neutral.
    names = [name for name, field in FIELDS.items() if field.rule in rules]
    return [name for name in names if name != "parallel_tool_calls"]


def mirror(*capabilities):
    """An engine that keeps the options of its latest request."""

    class Mirror(fdcomm.Engine):
        def add(self, request):
            self.options = request.options
            self.ids.add(request.id)

        def step(self):
            return [fdcomm.Output(id, embedding=[1.0], finish_reason="stop") for id in self.ids]

        def remove(self, request_id):
            self.ids.remove(request_id)

    engine = Mirror()
    engine.ids = set()
    engine.capabilities = ["embeddings", *capabilities]
    return engine


def ask(http, name, value):
    route = ROUTES.get(name, CHAT)
    return http.call("POST", route, {**BODIES[route], name: value})


def assert_refused(http, name):
    status, body = ask(http, name, VALUES.get(name, 2))
    assert (status, body["error"]["param"]) == (400, name)
    assert name in body["error"]["message"]


def assert_passed_on(http, engine, name):
    value = VALUES.get(name, 2)
    assert ask(http, name, value)[0] == 200, name
    assert engine.options[name] == value


@pytest.fixture(scope="module")
def ngram():
    with over_http(NgramEngine(CORPUS)) as http:
        yield http


def answer(http, route, body):
    """A reply without what differs from call to call."""

    def steady(parts):
        return {name: parts[name] for name in parts.keys() - {"id", "created", "arrival_time"}}

    with http.open("POST", route, body) as response:
        assert response.status == 200, response.read()
        lines = response.read().decode().splitlines()
    documents = [line[line.index("{") :] for line in lines if "{" in line]
    return [json.loads(document, object_hook=steady) for document in documents]


def test_each_honoured_field_changes_the_reply(ngram):
    assert set(EFFECTS) == set(named(fields.HONOURED))
    for name, (route, rest, value) in EFFECTS.items():
        body = {**BODIES[route], **rest, "seed": 1, "max_tokens": 16, "ignore_eos": True}
        usual = answer(ngram, route, body)
        assert answer(ngram, route, body) == usual
        assert answer(ngram, route, {**body, name: value}) != usual, name


def test_a_strict_engine_refuses_each_other_field_and_takes_its_neutral_values():
    with over_http(mirror("strict")) as http:
        for name in FIELDS.keys() - EFFECTS.keys():
            if name != "parallel_tool_calls":
                assert_refused(http, name)
            for value in [None, *FIELDS[name].neutral]:
                assert ask(http, name, value)[0] == 200, name


def test_a_capability_lets_a_field_in_unless_the_endpoint_refuses_it():
    engine = mirror("strict", *FIELDS)
    with over_http(engine) as http:
        for name in named(fields.NEEDS_CAPABILITY, fields.WANTS_CAPABILITY, fields.NEEDS_TOOLS):
            if name != "tool_choice":  # it comes with tools
                assert_passed_on(http, engine, name)
        for name in named(fields.REFUSED):
            assert_refused(http, name)
        tooling = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        assert http.call("POST", CHAT, {"messages": HI, **tooling})[0] == 200
        assert engine.options == tooling


def test_a_users_engine_gets_what_it_may_be_reading_and_each_name_is_logged_once(caplog):
    engine = mirror()
    with over_http(engine) as http:
        for name in named(fields.NEEDS_CAPABILITY, fields.NEEDS_TOOLS, fields.REFUSED):
            assert_refused(http, name)
        for name in [*named(fields.WANTS_CAPABILITY), "a_name_of_its_own"] * 2:
            assert_passed_on(http, engine, name)
    warned_of = [record.args[0] for record in caplog.records if "ignoring" in record.msg]
    assert warned_of == named(fields.WANTS_CAPABILITY)


def test_the_ngram_engine_refuses_what_it_does_not_declare(ngram):
    for name in named(fields.NEEDS_CAPABILITY, fields.WANTS_CAPABILITY, fields.NEEDS_TOOLS):
        if name not in NgramEngine.capabilities:
            assert_refused(ngram, name)


def test_a_strict_function_has_only_the_sampling_options_that_it_declares(ipc, client):
    def engine(request):
        return "fine"

    engine.capabilities = ["strict", "top_k"]
    with running(engine, ipc):
        assert text_of(client.generate(top_k=5)) == "fine"
        assert until_error(client.generate(min_p=0.5), fdcomm.InvalidRequest).param == "min_p"


def test_a_final_message_can_be_continued(ngram):
    letter = [*HI, {"role": "assistant", "content": "Dear"}]
    body = {"messages": letter, "continue_final_message": True, "return_token_ids": True}
    [choice] = ngram.call("POST", CHAT, {**body, "max_tokens": 1})[1]["choices"]
    assert NgramEngine(CORPUS).decode(choice["prompt_token_ids"]) == "user: hi\nassistant: Dear"


def test_the_table_has_every_field_of_openais_own_types():
    types = pytest.importorskip("openai.types")
    chat = pytest.importorskip("openai.types.chat.completion_create_params")
    schemas = [
        types.completion_create_params.CompletionCreateParamsBase,
        chat.CompletionCreateParamsBase,
        types.EmbeddingCreateParams,
    ]
    names = {name for schema in schemas for name in schema.__annotations__}
    assert "verbosity" in names
    assert names - FIELDS.keys() <= WITHOUT_EFFECT


def test_the_docs_name_every_field_that_takes_a_capability():
    page = (ROOT / "docs/engines.md").read_text("utf-8")
    names = named(fields.NEEDS_CAPABILITY, fields.WANTS_CAPABILITY, fields.NEEDS_TOOLS)
    assert [name for name in names if f"`{name}`" not in page] == []


def test_the_example_calls_a_tool_and_reads_its_result(ipc, client):
    weather = runpy.run_path(str(ROOT / "docs/examples/tool_engine.py"))["weather"]
    question = [{"role": "user", "content": "What is the weather in Paris?"}]
    result = [*question, {"role": "tool", "content": "sunny"}]
    with running(weather, ipc):
        outputs = list(client.generate(messages=question, tools=TOOLS, stop="never"))
        assert text_of(client.generate(messages=result, tools=TOOLS)) == "The weather is sunny"
        forbidden = client.generate(messages=question, tools=TOOLS, tool_choice="none")
        assert "no tool" in text_of(forbidden)
    whole = fdcomm.messages.merge(outputs)
    [call] = whole.tool_calls
    assert call["function"] == {"name": "forecast", "arguments": '{"city": "Paris"}'}
    assert whole.finish_reason == "tool_calls"
    assert whole.usage["completion_tokens"] == 4
