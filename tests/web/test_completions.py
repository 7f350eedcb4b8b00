"""POST /v1/completions: what a reply holds."""

import math
import threading

import pytest

import fdcomm

from ..engines import counted, shout
from ..support import choices_of, running, streamed_text
from .rig import endpoint, gauge, refusal

USAGE = {"include_usage": True}


def both_ways(web, **body):
    """The text, finish reason and token count, which must be equal whole and streamed."""
    status, whole = web.complete(**body)
    assert status == 200, whole
    chunks = web.stream(**body, stream_options=USAGE)
    *earlier, last = choices_of(chunks)
    assert [choice["finish_reason"] for choice in earlier] == [None] * len(earlier)
    (choice,) = whole["choices"]
    assert streamed_text(chunks) == choice["text"]
    assert last["finish_reason"] == choice["finish_reason"]
    assert chunks[-2]["usage"] == whole["usage"]
    assert chunks[-1] == "[DONE]"
    return choice["text"], choice["finish_reason"], whole["usage"]["completion_tokens"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        pytest.param(
            {"script": list("abcdefghi"), "max_tokens": 3},
            ("abc", "length", 3),
            id="cut by max_tokens",
        ),
        pytest.param(
            {"script": ["a", "b", ""], "max_tokens": 3}, ("ab", "stop", 2), id="end of sequence"
        ),
        pytest.param({"script": ["only"]}, ("only", "stop", 1), id="one message"),
        pytest.param({}, (counted("p", 16), "length", 16), id="16 tokens by default"),
        pytest.param({"max_tokens": 0}, ("", "length", 0), id="no tokens"),
        pytest.param(
            {"max_tokens": 900}, (counted("p", 900), "length", 900), id="longer than a window"
        ),
        pytest.param(
            {"script": ["x E", "N", "D y", "z"], "stop": "END"},
            ("x ", "stop", 3),
            id="split stop string",
        ),
        pytest.param(
            {"script": ["x E", "N", ""], "stop": "END"},
            ("x EN", "stop", 2),
            id="half a stop string",
        ),
        pytest.param({"stop": [*"uvwxyz", "2"]}, ("p0 p1 p", "stop", 3), id="more than four stops"),
        pytest.param({"script": [[0xE2], [0x9C], [0x85]]}, ("✅", "stop", 3), id="split character"),
        pytest.param({"script": ["a", "b"], "echo": True}, ("pab", "stop", 2), id="echo"),
        pytest.param(
            {"script": [{"text": "ab", "token_ids": [1, 2]}]},
            ("ab", "stop", 2),
            id="tokens, not messages",
        ),
        pytest.param(
            {"script": ['\n\ndata: [DONE]\r\n"\\', "\u2028\0\ud800"]},
            ('\n\ndata: [DONE]\r\n"\\\u2028\0\ud800', "stop", 2),
            id="text that looks like framing",
        ),
    ],
)
def test_whole_and_streamed_replies_agree_and_are_right(web, body, expected):
    assert both_ways(web, prompt="p", **body) == expected


def test_a_whole_reply_has_openais_shape(web):
    _, body = web.complete(prompt="one two", model="m", script=["a", "b"])
    assert body.pop("id").startswith("cmpl-")
    assert type(body.pop("created")) is int
    assert body["choices"][0].pop("arrival_time") > 0
    assert body == {
        "object": "text_completion",
        "model": "default",
        "choices": [{"index": 0, "text": "ab", "logprobs": None, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 2, "completion_tokens": 2, "total_tokens": 4},
    }


def test_each_token_is_one_event_and_all_share_an_envelope(start):
    *chunks, done = start(model='a "b"%d\n').stream(prompt="p", max_tokens=40)
    assert [choice["text"] for choice in choices_of(chunks)] == [
        f"p{number} " for number in range(40)
    ]
    assert {tuple(chunk) for chunk in chunks} == {("id", "object", "created", "model", "choices")}
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    assert {(chunk["object"], chunk["model"]) for chunk in chunks} == {
        ("text_completion", 'a "b"%d\n')
    }
    shapes = {tuple(choice) for choice in choices_of(chunks)}
    assert len(shapes) == 1  # of the short path, and of the general one
    arrivals = [choice["arrival_time"] for choice in choices_of(chunks)]
    assert arrivals == sorted(arrivals)
    assert done == "[DONE]"


def test_usage_is_streamed_once_for_the_whole_call(web):
    *chunks, last, _ = web.stream(prompt=["a", "b c"], n=2, max_tokens=3, stream_options=USAGE)
    assert [chunk["usage"] for chunk in chunks] == [None] * 12
    assert last["choices"] == []
    assert last["usage"] == {"prompt_tokens": 3, "completion_tokens": 12, "total_tokens": 15}


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a", [("a", None)]),
        ([""], [("", None)]),
        (["a", "b"], [("a", None), ("b", None)]),
        ([5, 0], [("", [5, 0])]),
        ([[5], [6, 7]], [("", [5]), ("", [6, 7])]),
    ],
)
def test_a_prompt_takes_four_shapes(web, scripted, prompt, expected):
    _, body = web.complete(prompt=prompt, max_tokens=1)
    assert [choice["index"] for choice in body["choices"]] == list(range(len(expected)))
    assert [(request.prompt, request.prompt_token_ids) for request in scripted.seen] == expected


def test_choices_are_ordered_by_prompt_then_sample_each_with_its_own_logprobs(ngram):
    body = {
        "prompt": ["the", "a cat"],
        "n": 2,
        "echo": True,
        "logprobs": 1,
        "seed": 3,
        "max_tokens": 6,
    }
    choices, chunks = ngram.complete(**body)[1]["choices"], ngram.stream(**body)
    assert [choice["index"] for choice in choices] == [0, 1, 2, 3]
    for choice, prompt in zip(choices, ["the", "the", "a cat", "a cat"]):
        assert choice["text"].startswith(prompt)
        assert (
            "".join(choice["logprobs"]["tokens"])
            == choice["text"]
            == streamed_text(chunks, choice["index"])
        )
        for name, whole in choice["logprobs"].items():
            assert [
                item
                for part in choices_of(chunks, choice["index"])
                for item in part["logprobs"][name]
            ] == whole


def test_echo_scores_the_prompt_and_exactly_one_generated_token(ngram):
    """As lm-eval asks, and reads."""
    ids = ngram.engine.encode(" the dog sat")
    _, body = ngram.complete(
        prompt=[ids], echo=True, logprobs=1, max_tokens=1, temperature=0, seed=1234
    )
    logprobs = body["choices"][0]["logprobs"]
    assert logprobs["tokens"] == [" the", " dog", " sat", " on"]
    assert logprobs["text_offset"] == [0, 4, 8, 12]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert [math.exp(score) for score in logprobs["token_logprobs"][1:]] == pytest.approx(
        [0.5, 0.5, 1], abs=1e-4
    )
    assert logprobs["token_logprobs"][-1] == max(logprobs["top_logprobs"][-1].values())


def test_the_end_of_sequence_token_has_its_logprob_entry(ngram):
    _, body = ngram.complete(
        prompt=" the mat .", echo=True, logprobs=1, max_tokens=1, temperature=0
    )
    assert body["choices"][0]["logprobs"]["tokens"] == [" the", " mat", " .", ""]


def test_echo_with_no_tokens_scores_the_prompt_alone(ngram):
    assert both_ways(ngram, prompt="ab", echo=True, logprobs=10, max_tokens=0) == (
        "ab",
        "length",
        0,
    )
    _, body = ngram.complete(prompt="ab", echo=True, logprobs=10, max_tokens=0)
    assert body["choices"][0]["logprobs"]["tokens"] == ["a", "b"]


def test_logprobs_zero_is_not_off(ngram):
    _, body = ngram.complete(prompt=" dog sat", logprobs=0, max_tokens=1)
    logprobs = body["choices"][0]["logprobs"]
    assert logprobs["top_logprobs"] == [{" on": logprobs["token_logprobs"][0]}]


def test_an_overlong_prompt_is_a_400_even_when_streaming(ngram):
    answer = ngram.complete(prompt=[1] * 40000, stream=True)
    assert refusal(answer) == (400, "prompt", "context_length_exceeded")
    what_litellm_looks_for = "this model's maximum context length is"
    assert what_litellm_looks_for in answer[1]["error"]["message"]


def test_ignore_eos_runs_to_max_tokens(ngram):
    _, reason, tokens = both_ways(ngram, prompt="the", ignore_eos=True, max_tokens=200, seed=1)
    assert (reason, tokens) == ("length", 200)


@pytest.mark.parametrize(
    "extras",
    [{"max_streaming_response_tokens": 3}, {"suffix": {"max_streaming_response_tokens": 3}}],
)
def test_tokens_can_be_merged_into_fewer_events(web, extras):
    chunks = web.stream(prompt="p", script=list("abcdefg"), **extras)
    assert [choice["text"] for choice in choices_of(chunks)] == ["abc", "def", "g"]


def test_outputs_held_for_merging_are_bounded_in_bytes(web, monkeypatch):
    monkeypatch.setattr("fdcomm.web.chunks.HELD_BYTES", 20_000)
    body = {"prompt": "p", "n": 2, "script": ["x" * 4000] * 7}
    chunks = web.stream(**body, max_streaming_response_tokens=65536)
    for index in range(2):
        assert [len(choice["text"]) for choice in choices_of(chunks, index)] == [12000, 12000, 4000]


def test_text_held_for_merging_is_sent_ahead_of_an_error(web):
    chunks = web.stream(
        prompt="p", script=["a", "b", {"raise": "boom"}], max_streaming_response_tokens=9
    )
    assert streamed_text(chunks) == "ab"
    assert chunks[-1]["error"]["code"] == "internal_error"


@pytest.mark.parametrize("extras", [{"return_token_ids": True}, {"suffix": {"training": True}}])
def test_token_ids_come_with_the_prompts_first(web, extras):
    body = {
        "prompt": [5, 6],
        "script": [{"text": "a", "token_ids": [7]}, {"text": "b", "token_ids": [8]}],
        **extras,
    }
    assert [choice["token_ids"] for choice in choices_of(web.stream(**body))] == [[5, 6], [7], [8]]
    (choice,) = web.complete(**body)[1]["choices"]
    assert choice["token_ids"] == [5, 6, 7, 8]
    assert (choice["prompt_token_ids"], choice["completion_token_ids"]) == ([5, 6], [7, 8])


def test_a_field_outside_suffix_wins(web):
    _, body = web.complete(
        prompt="p", max_tokens=1, return_token_ids=False, suffix={"training": True}
    )
    assert "token_ids" not in body["choices"][0]


def test_reasoning_is_kept_apart_from_the_text(web):
    body = {"prompt": "p", "script": [{"reasoning": "h"}, {"reasoning": "m"}, "yes"]}
    assert [choice.get("reasoning_content") for choice in choices_of(web.stream(**body))] == [
        "h",
        "m",
        None,
    ]
    (choice,) = web.complete(**body)[1]["choices"]
    assert (choice["reasoning_content"], choice["text"]) == ("hm", "yes")


def test_aggregated_outputs_lose_no_text_or_count(ipc):
    with running(shout, ipc, aggregate=True), endpoint(ipc, client_limits={"window": 8}) as web:
        assert both_ways(web, prompt="a " * 300, max_tokens=999) == ("A " * 300, "stop", 300)


def test_a_loop_that_gives_no_usage_is_still_counted(ipc):
    def answer_twice():
        for _ in range(2):
            request = server.receive()
            server.send(
                [
                    fdcomm.Output(request.id, "a"),
                    fdcomm.Output(request.id, "b", finish_reason="stop"),
                ]
            )

    with fdcomm.Server(ipc) as server, endpoint(ipc) as web:
        threading.Thread(target=answer_twice, daemon=True).start()
        assert both_ways(web, prompt="p q r") == ("ab", "stop", 2)
        assert gauge(web, "prompt_tokens_total") == 6
