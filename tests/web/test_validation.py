"""What bodies are taken, and that the rest get a 400 that names the field."""

import json
import random

import pytest

from .rig import CHAT, HI, ScriptedEngine, refusal
from .tooling import served

COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
LEAST = {
    COMPLETIONS: {"prompt": "the", "max_tokens": 2},
    CHAT: {"messages": HI, "max_tokens": 2},
    EMBEDDINGS: {"input": "the"},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}

BAD_ANYWHERE = {
    "model": [1, ["m"]],
    "n": [0, 129, True, "2"],
    "max_tokens": [-1, 1.5, "3", True, 2**70],
    "temperature": [-0.1, 2.1, "1", False],
    "top_p": [1.1, -1, []],
    "seed": ["1", 2**80, 0.5, 1e17],
    "stop": [1, [1], [None], {}, ["x"] * 65, "x" * 257],
    "stream": ["true", 1],
    "stream_options": [True, []],
    "frequency_penalty": [3, "0"],
    "user": [5],
    "ignore_eos": ["yes"],
    "max_streaming_response_tokens": [0, "2"],
    "return_token_ids": [1],
    "resumable": [True],
    "prompt_token_ids": ["1", [-1], [[]], [1.5], 5],
    "chat_template_kwargs": ["x"],
    "best_of": [2],
    "tools": [[{"type": "function", "function": {"name": "f"}}]],
    "tool_choice": ["required"],
    "modalities": [["text", "audio"]],
    "logit_bias": [{"5": 100}],
    "response_format": [{"type": "json_object"}],
    "repetition_penalty": [1.2],
    "suffix": ["the end"],
}
BAD = {
    COMPLETIONS: {
        **BAD_ANYWHERE,
        "prompt": [
            None,
            [],
            True,
            [True],
            [[]],
            5,
            {"a": 1},
            ["a", 1],
            [-1],
            [[1], "a"],
            [1.5],
            [10**30],
        ],
        "logprobs": [True, -1, 21],
        "echo": [1],
    },
    CHAT: {
        **BAD_ANYWHERE,
        "messages": [
            None,
            [],
            "hi",
            ["hi"],
            [{"content": "hi"}],
            [{"role": "robot", "content": "hi"}],
            [{"role": "user"}],
            *(
                [{"role": "user", "content": content}]
                for content in (5, [], [IMAGE], [{}], [{"type": "text"}])
            ),
        ],
        "max_completion_tokens": [-1, "2"],
        "logprobs": [1],
        "top_logprobs": [1, 21],
        "echo": [True],
    },
    EMBEDDINGS: {
        "input": [None, "", [], ["a", ""], 5],
        "encoding_format": ["int8", []],
        "dimensions": [8],
        "embed_dtype": ["float16"],
        "endianness": ["big"],
        "stream": [True],
    },
}


@pytest.mark.parametrize("path", BAD)
def test_a_bad_or_unsupported_field_is_a_400_that_names_it(ngram, path):
    for name, values in BAD[path].items():
        for value in values:
            answer = ngram.call("POST", path, {**LEAST[path], name: value})
            assert answer[0] == 400, (name, value)
            assert refusal(answer)[1] == name, value


@pytest.mark.parametrize("path", BAD)
def test_null_means_absent(ngram, path):
    assert ngram.call("POST", path, {**dict.fromkeys(BAD[path]), **LEAST[path]})[0] == 200


PARTS = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
AS_CLIENTS_SEND = {
    "lm-eval scoring": (
        COMPLETIONS,
        {"prompt": [[5, 6]], "echo": True, "logprobs": 1, "max_tokens": 1, "seed": 1234},
    ),
    "lm-eval generation": (
        COMPLETIONS,
        {"prompt": ["a", "b"], "stop": [*"12345"], "seed": 1},
    ),
    "guidellm": (
        CHAT,
        {
            "messages": PARTS,
            "max_completion_tokens": 3,
            "stop": None,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        },
    ),
    "vllm bench": (
        COMPLETIONS,
        {"prompt": "a", "repetition_penalty": 1.0, "logprobs": None, **STREAMED},
    ),
    "aiperf": (CHAT, {"messages": [{**HI[0], "name": ""}], "max_completion_tokens": 3, **STREAMED}),
    "LangChain OpenAI": (
        COMPLETIONS,
        {
            "prompt": ["a"] * 20,
            "max_tokens": 256,
            "temperature": 0.7,
            "top_p": 1,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "n": 1,
            "seed": None,
            "logprobs": None,
            "logit_bias": {},
            "best_of": 1,
        },
    ),
    "LangChain ChatOpenAI": (
        CHAT,
        {
            "messages": [
                *HI,
                {"role": "assistant", "content": None, "tool_calls": []},
                {"role": "tool", "content": "4"},
            ],
            "max_completion_tokens": 3,
            "stream": False,
        },
    ),
    "LiteLLM": (EMBEDDINGS, {"input": ["a"], "encoding_format": None, "user": "u"}),
    "neutral values": (
        CHAT,
        {
            **LEAST[CHAT],
            "tools": [],
            "tool_choice": "none",
            "response_format": {"type": "text"},
            "top_k": -1,
            "n": 2,
            "best_of": 2,
            "logprobs": False,
            "top_logprobs": 0,
            "stop": "",
            "suffix": "",
            "chat_template": "",
            "stream_options": {"include_usage": None},
        },
    ),
}


@pytest.mark.parametrize("client", AS_CLIENTS_SEND)
def test_what_real_clients_send_is_taken(ngram, client):
    path, body = AS_CLIENTS_SEND[client]
    with ngram.open("POST", path, {"model": "m", **body}, {"x-request-id": "theirs"}) as response:
        data = response.read()
    assert response.status == 200, data
    assert (
        data.endswith(b"\n\ndata: [DONE]\n\n") if body.get("stream") else json.loads(data)["usage"]
    )


def test_an_engine_that_takes_any_option_gets_each_as_an_option_and_nothing_else():
    scripted = ScriptedEngine()
    scripted.capabilities = ["*"]
    extras = {
        "user": "alice",
        "colour": {"a": [1]},
        "id": "mine",
        "embed": True,
        "handoff": {},
        "timeout": 0,
    }
    with served(scripted) as web:
        fields = {"max_tokens": 1, "temperature": 0.5, "top_p": 0.25, "gone": None}
        _, body = web.complete(prompt="p", **fields, **extras)
    (request,) = scripted.seen
    assert request.options == extras
    assert (request.temperature, request.top_p, request.embed, request.handoff) == (
        0.5,
        0.25,
        False,
        None,
    )
    assert request.id == body["id"] + "-0"
    assert "alice" not in request.id


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_body_is_read_however_it_was_saved_and_labelled(web, encoding):
    data = '{\r\n"prompt": "é✅", "max_tokens": 1}\r\n'.encode(encoding)
    as_curl_says = {"Content-Type": "application/x-www-form-urlencoded"}
    _, body = web.call("POST", "/v1/completions/?api-version=1", data, as_curl_says)
    assert body["choices"][0]["text"] == "é✅0 "


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[]",
        b"null",
        b'{"prompt": "a"',
        b'{"prompt": "\xe9"}',
        b"{'prompt': 1}",
        b'{"a": NaN}',
        b"\0\0\0\xff",
    ],
)
def test_a_body_that_is_no_json_object_is_a_400(web, data):
    assert refusal(web.call("POST", COMPLETIONS, data)) == (400, None, "invalid_json")


def test_a_whole_number_may_be_written_with_a_point(ngram):
    numbers = {"n": 2, "max_tokens": 3, "seed": 4, "logprobs": 1, "top_k": 2}
    pointed = {name: float(value) for name, value in numbers.items()}

    def scores(fields):
        _, body = ngram.complete(prompt="the", **fields)
        return [choice["logprobs"] for choice in body["choices"]]

    assert scores(pointed) == scores(numbers)


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize("beside", [{}, {"prompt": ""}, {"prompt": "other", "messages": HI}])
def test_prompt_token_ids_are_the_prompt(ngram, path, beside):
    ids = ngram.engine.encode(" the dog sat")
    body = {"prompt_token_ids": ids, "max_tokens": 1, "temperature": 0, **beside}
    status, answer = ngram.call("POST", path, body)
    assert status == 200, answer
    (choice,) = answer["choices"]
    assert choice.get("text", choice.get("message", {}).get("content")) == " on"
    assert answer["usage"]["prompt_tokens"] == 3


def test_several_lists_of_prompt_token_ids_are_several_prompts_and_none_is_absent(web, scripted):
    web.complete(prompt="", prompt_token_ids=[[5], [6, 7]], max_tokens=1)
    web.complete(prompt="p", prompt_token_ids=[], max_tokens=1)
    assert [request.prompt_token_ids for request in scripted.seen] == [[5], [6, 7], None]
    answer = web.call("POST", CHAT, {"prompt_token_ids": [[5], [6]]})
    assert refusal(answer)[:2] == (400, "prompt_token_ids")


def test_half_an_emoji_becomes_a_replacement_character(web, scripted, ngram):
    cut = "😀 a \ud83d"
    whole = "😀 a \ufffd"
    web.complete(prompt=[cut], stop=cut, max_tokens=1)
    message = {"role": "user", "content": [{"type": "text", "text": cut}], "name": cut}
    web.call("POST", CHAT, {"messages": [message], "max_tokens": 1})
    completion, chat = scripted.seen
    assert (completion.prompt, completion.stop) == (whole, [whole])
    assert chat.messages == [{"role": "user", "content": whole, "name": whole}]
    assert ngram.complete(prompt=cut, echo=True, max_tokens=0)[1]["choices"][0]["text"] == whole
    assert ngram.call("POST", EMBEDDINGS, {"input": cut})[0] == 200


def test_a_number_too_large_for_json_is_a_400(web):
    assert web.call("POST", COMPLETIONS, b'{"prompt": "a", "script": 1e999}')[0] == 400


@pytest.mark.parametrize(
    "shape",
    [
        '{"messages":[{"role":"user","content":[{"type":%s}]}]}',
        '{"messages":[{"role":"user","content":""}],"script":%s}',
    ],
)
def test_deep_nesting_is_a_400_at_any_depth(web, shape):
    near_the_limit = range(960, 1001)  # where the parser leaves other code no stack
    for depth in (70, *near_the_limit, 1490, 100_000):
        nested = "[" * depth + "]" * depth
        assert web.call("POST", CHAT, (shape % nested).encode())[0] == 400, depth


def test_a_call_may_not_multiply_itself_beyond_bounds(start):
    web = start(body_bytes=10_000, max_choices=8)
    assert refusal(web.complete(prompt="x" * 9000, n=8))[:2] == (400, "prompt")
    assert refusal(web.complete(prompt=["a", "b"], n=5))[:2] == (400, "n")


@pytest.mark.parametrize("path", BAD)
def test_no_mix_of_values_gives_a_500_or_a_broken_stream(ngram, path):
    dice = random.Random(path)
    names = [
        *BAD[COMPLETIONS],
        *BAD[CHAT],
        *BAD[EMBEDDINGS],
        "top_k",
        "training",
        "include_usage",
        "role",
        "type",
    ]
    atoms = [
        None,
        True,
        True,
        False,
        0,
        1,
        2,
        -1,
        0.5,
        1e-320,
        1e308,
        2**63,
        "",
        "a",
        "\ud800",
        "text",
        "user",
    ]

    def value(depth=2):
        kind = dice.randrange(5) if depth else 0
        if kind < 3:
            return dice.choice(atoms)
        items = [value(depth - 1) for _ in range(dice.randrange(3))]
        return items if kind == 3 else {dice.choice(names): item for item in items}

    statuses = set()
    for _ in range(300):
        body = {**LEAST[path], **{dice.choice(names): value() for _ in range(dice.randint(1, 3))}}
        with ngram.open("POST", path, body) as response:
            data = response.read()
        statuses.add(response.status)
        assert response.status == 400 or (response.status == 200 and b'"error"' not in data), (
            body,
            data,
        )
    assert statuses == {200, 400}
