"""Logprobs of tokens that are no whole characters, and of tokens that can't happen."""

import math

import pytest

import fdcomm

from ..support import choices_of
from .rig import CHAT, HI
from .tooling import served


def spelled_in_bytes(request):
    """Says "aé✅b", each byte as a token. The first token is impossible."""
    for place, byte in enumerate("aé✅b".encode()):
        token = bytes([byte]).decode(errors="replace")
        score = -math.inf if place == 0 else -1.0
        entry = {"token": token, "logprob": score, "top": [[token, score]], "bytes": [byte]}
        yield fdcomm.Output("", bytes([byte]), logprobs=[entry])


spelled_in_bytes.capabilities = ["logprobs"]


@pytest.fixture(scope="module")
def speller():
    with served(spelled_in_bytes) as web:
        yield web


def test_a_chat_gives_each_tokens_own_bytes(speller):
    body = {"messages": HI, "logprobs": True, "top_logprobs": 1}
    (choice,) = speller.call("POST", CHAT, body)[1]["choices"]
    entries = choice["logprobs"]["content"]
    assert choice["message"]["content"] == "aé✅b"
    assert [entry["bytes"] for entry in entries[:3]] == [[97], [195], [169]]
    assert entries[1]["top_logprobs"][0]["bytes"] == [195]


def test_offsets_count_the_characters_of_the_text(speller):
    (choice,) = speller.complete(prompt="p", logprobs=0)[1]["choices"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 2, 2, 2, 3]
    parts = choices_of(speller.stream(prompt="p", logprobs=0))
    streamed = [offset for part in parts for offset in part["logprobs"]["text_offset"]]
    assert streamed == choice["logprobs"]["text_offset"]


def test_the_ngram_engines_offsets_are_right_after_a_character_of_two_tokens(ngram):
    _, body = ngram.complete(prompt="é the", echo=True, logprobs=0, max_tokens=0)
    logprobs = body["choices"][0]["logprobs"]
    assert logprobs["tokens"][-1] == " the"
    assert logprobs["text_offset"] == [0, 0, 1]


def test_minus_infinity_is_minus_9999(speller):
    logprobs = speller.complete(prompt="p", logprobs=1)[1]["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"][0] == -9999.0
    assert logprobs["top_logprobs"][0] == {"a": -9999.0}
    chunks = speller.stream(CHAT, messages=HI, logprobs=True, top_logprobs=1)
    (entry,) = choices_of(chunks)[1]["logprobs"]["content"]
    assert entry["logprob"] == entry["top_logprobs"][0]["logprob"] == -9999.0
