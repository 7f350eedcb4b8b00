"""An option is declared, harmless or refused."""

import pytest

import fdcomm
from fdcomm import InvalidRequest, Request
from fdcomm.engine.ngram import NgramEngine
from fdcomm.options import HARMLESS, check_request

from ..support import running, text_of, until_error
from .rig import CHAT, Desk, over_http

HI = [{"role": "user", "content": "hi"}]
CORPUS = "the cat sat on the mat and the dog sat on the cat and the rat ran to the hat"
TOOLING = {"tools": [{}], "tool_choice": "required", "parallel_tool_calls": False}


def checked(capabilities, **fields):
    """The options that reach the engine. The endpoint and the runner both apply the rule."""
    request = Request.of("a", fields)
    given = request.options
    before = dict(given)
    check_request(request, capabilities)
    once = dict(request.options)
    check_request(request, capabilities)
    assert request.options == once
    assert given == before  # a call's choices share it
    return once


def test_a_declared_option_reaches_the_engine_and_so_does_user():
    assert checked(["top_k"], top_k=0, user="me", store=True) == {"top_k": 0, "user": "me"}
    assert checked(["tools"], **TOOLING) == TOOLING
    assert checked(["*"], mine=1, **TOOLING) == {"mine": 1, **TOOLING}


def test_a_harmless_option_is_dropped_and_any_other_value_of_it_is_refused():
    for name, values in HARMLESS.items():
        for value in [None, *(values or ["anything"])]:
            assert checked([], options={name: value}).keys() <= {"user"}
        if values:
            with pytest.raises(InvalidRequest, match=f"can't honour {name}: leave it out"):
                checked([], options={name: "something"})


def test_a_wildcard_stands_only_for_options():
    for fields in ({"logprobs": 0}, {"embed": True}, {"prompt": "", "prompt_token_ids": [1]}):
        with pytest.raises(InvalidRequest):
            checked(["*"], **fields)


def test_ids_that_come_with_their_text_need_no_capability():
    assert checked([], prompt_token_ids=[1]) == {}


@pytest.mark.parametrize(
    "fields, param, words",
    [
        ({"max_token": 5}, "max_token", "did you mean max_tokens"),
        ({"mod": "calm"}, "mod", "did you mean mood"),
        ({"n": 3}, "n", "once for each choice"),
        ({"max_completion_tokens": 3}, "max_completion_tokens", "use max_tokens"),
        ({"top_k": 3}, "top_k", "add 'top_k' to its capabilities"),
        ({"tool_choice": "required"}, "tool_choice", "add 'tools' to"),
        ({"logprobs": 0}, "logprobs", "add 'logprobs' to"),
        ({"embed": True}, "input", "add 'embeddings' to"),
        ({"prompt": [5]}, "prompt", "send text.*add 'token_ids' to"),
        ({"x" * 10**6: 1}, "x" * 100, "leave it out"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_runner_refuses_by_name_and_gives_the_remedy(ipc, client, fields, param, words):
    def engine(request):
        return request.options["mood"]

    engine.capabilities = ["mood"]
    with running(engine, ipc):
        stream = client.generate(**{"prompt": "a", **fields})
        assert until_error(stream, InvalidRequest, words).param == param
        assert text_of(client.generate("a", mood="calm", verbosity="low")) == "calm"


def test_over_http_a_function_gets_nothing_that_it_would_ignore():
    def engine(request):
        return fdcomm.Output("", "one. two.", embedding=[1.0] if request.embed else None)

    engine.capabilities = ["embeddings"]
    asking = {
        "structured_outputs": {"choice": ["a"]},
        "ignore_eos": True,
        "top_k": 5,
        "min_tokens": 2,
        "chat_template": "{{ messages }}",
    }
    with over_http(engine) as http:
        for name, value in asking.items():
            status, body = http.call("POST", CHAT, {"messages": HI, name: value})
            assert (status, body["error"]["param"]) == (400, name)
        status, body = http.call("POST", "/v1/embeddings", {"input": [[1], [2]]})
        assert status == 400
        assert "check_embedding_ctx_length" in body["error"]["message"]
        _, body = http.complete(prompt="a", stop=".", include_stop_str_in_output=True)
        assert body["choices"][0]["text"] == "one."


def test_capabilities_as_one_string_are_a_start_up_error():
    engine = fdcomm.Engine()
    engine.capabilities = "tools"
    with pytest.raises(fdcomm.ConfigError, match=r"such as \['tools'\]"):
        fdcomm.Runner(Desk(), engine)


def test_the_ngram_engine_continues_a_final_message():
    engine = NgramEngine(CORPUS)
    letter = [*HI, {"role": "assistant", "content": "Dear"}]
    body = {"messages": letter, "continue_final_message": True, "return_token_ids": True}
    with over_http(engine) as http:
        [choice] = http.call("POST", CHAT, {**body, "max_tokens": 1})[1]["choices"]
    assert engine.decode(choice["prompt_token_ids"]) == "user: hi\nassistant: Dear"
