"""One caller has long prompts scored, and the other streams go on."""

import time

import pytest

from fdcomm.engine.trigrams import help_topics

from ..support import Process, events
from .rig import Sse


@pytest.mark.parametrize("mode", ["per-worker"])
def test_scoring_long_prompts_does_not_stop_a_running_stream(rig):
    choices = rig.size(2, 64)
    prompt = help_topics()[: rig.size(4_000, 40_000)]
    body = {"prompt": prompt, "echo": True, "logprobs": 20, "n": choices, "max_tokens": 1}

    def count_scored_choices():
        with web.open("POST", "/v1/completions", {**body, "stream": True}) as response:
            assert response.status == 200, response.read()
            # Counted unparsed, or this process would be too busy to time the other stream.
            return sum(line.count(b'"token_logprobs":[null,') for line in response)

    with Process("serve", "--port", 0, "--step-ms", 5) as process:
        web = process.http()
        with Sse(web, "The", max_tokens=30_000, ignore_eos=True).response as steady:
            scoring = rig.background(count_scored_choices)
            longest_gap = 0
            last = time.monotonic()
            for _ in events(steady):
                now = time.monotonic()
                longest_gap = max(longest_gap, now - last)
                last = now
                if scoring.done():
                    break
            assert scoring.done(), "the steady stream ended"
    assert scoring.result() == choices
    # What remains is the time to encode, decode and format one output of 6 MB.
    rig.took(longest_gap, 2.0, "the longest gap in a stream beside the scoring")
