"""The short path of a streamed token says just what the general one would."""

import json

import pytest

from fdcomm import EngineError, Output
from fdcomm.messages import PARTS
from fdcomm.web.call import Visit
from fdcomm.web.chat import Chat
from fdcomm.web.chunks import ChunkStream
from fdcomm.web.completions import Completion

EXAMPLES = {
    "finish_reason": "stop",
    "logprobs": [{"token": "a", "logprob": -1.0, "top": []}],
    "reasoning": "hm",
    "embedding": [1.0],
    "usage": {"prompt_tokens": 1, "completion_tokens": 1},
    "prompt": {"text": "p"},
    "extra": 5,
    "tool_calls": [{"index": 0, "function": {"name": "f"}}],
}


@pytest.mark.parametrize("part", [None, *sorted(PARTS.keys() - {"error"})])
@pytest.mark.parametrize("call", [Chat("m"), Completion("m", echo=True)], ids=["chat", "text"])
def test_no_part_of_an_output_is_lost_on_the_short_path(call, part):
    output = Output("id", 'a"é', [1], **({part: EXAMPLES[part]} if part else {}))
    stream = ChunkStream(call, [], lambda: True, Visit())
    stream.on_outputs(0, [output])
    lines = next(iter(stream)).decode().splitlines()
    last_event = [line for line in lines if line.startswith("data: {")][-1]
    (sent,) = json.loads(last_event[len("data: ") :])["choices"]
    general = call.chunk_choice(0, output, elapsed=sent.get("arrival_time", 0))
    assert sent == general


def test_a_bad_output_that_was_held_does_not_hide_the_error():
    stream = ChunkStream(Chat("m", tokens_per_event=2, offsets=[0]), [], lambda: True, Visit())
    nameless = Output("id", tool_calls=[{"index": 0}])
    stream.on_outputs(0, [nameless, Output("id", error=EngineError("boom"))])
    assert b"boom" in b"".join(stream)
