"""One table says what an output's optional parts are, and every path goes by it."""

import dataclasses
import math

import pytest

from fdcomm import EngineError, Output, Request, errors
from fdcomm.rows import PARTS, merge, output_of, row_of, size_of
from fdcomm.transport import wire

from ..outputs import merged

SAMPLES = {
    "finish_reason": "stop",
    "logprobs": [{"token": "a", "logprob": -1.0, "top": []}],
    "reasoning": "hm",
    "embedding": [1.0],
    "usage": {"prompt_tokens": 1, "completion_tokens": 2},
    "prompt": {"text": "p"},
    "extra": {"k": 1},
    "error": EngineError("no"),
    "tool_calls": [{"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}],
}


def over_the_wire(output):
    return output_of(wire.decode_row(wire.encode_row(row_of(output))))


def test_the_table_has_every_optional_field():
    optional = {field.name for field in dataclasses.fields(Output) if field.default is None}
    assert set(PARTS) == optional == set(SAMPLES)


@pytest.mark.parametrize("name", SAMPLES)
def test_no_path_loses_a_part(name):
    bare = Output("r", "t")
    output = Output("r", "t", **{name: SAMPLES[name]})
    rows = wire.merge_rows([wire.encode_row(row_of(each)) for each in (bare, output, bare)])
    aggregated = output_of(merge([wire.decode_row(row) for row in rows]))
    for result in (over_the_wire(output), merged([bare, output, bare]), aggregated):
        assert repr(getattr(result, name)) == repr(SAMPLES[name])
    assert size_of(row_of(output)) > size_of(row_of(bare))
    assert row_of(bare) == ("t", [], {})
    assert row_of(output) == ("t", [], {name: SAMPLES[name]})


def test_the_deltas_of_tool_calls_merge_into_whole_calls():
    deltas = [
        {"index": 0, "id": "a", "function": {"name": "f", "arguments": ""}},
        {"index": 1, "id": "b", "function": {"name": "g", "arguments": "["}},
        {"index": 0, "function": {"arguments": "{}"}},
        {"index": 1, "function": {"arguments": "]"}},
    ]
    assert merged([Output("r", tool_calls=[delta]) for delta in deltas]).tool_calls == [
        {"index": 0, "id": "a", "function": {"name": "f", "arguments": "{}"}},
        {"index": 1, "id": "b", "function": {"name": "g", "arguments": "[]"}},
    ]


def test_minus_infinity_is_a_logprob_but_no_embedding():
    entry = {"token": "a", "logprob": -math.inf, "top": [("b", -math.inf)]}
    output = over_the_wire(Output("r", logprobs=[entry], prompt={"logprobs": [entry]}))
    finite = [{"token": "a", "logprob": -9999.0, "top": [["b", -9999.0]]}]
    assert output.logprobs == output.prompt["logprobs"] == finite
    pytest.raises(ValueError, over_the_wire, Output("r", embedding=[-math.inf]))


def test_an_exception_whose_message_cannot_be_printed_still_crosses_the_link():
    class Unprintable(BaseException):
        def __str__(self):
            raise TypeError

    error = errors.from_dict(errors.to_dict(Unprintable()))
    assert (type(error), error.code) == (EngineError, "Unprintable")


@pytest.mark.parametrize(
    "text", ["", " ", "a" * 70_000, "ab " * 70_000, "a " * 70_000, " a" * 70_000], ids=len
)
def test_the_words_of_a_long_prompt_are_counted_exactly(text):
    assert Request(prompt=text).count_prompt() == len(text.split())
