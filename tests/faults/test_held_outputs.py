"""A call that asks for its tokens in very large events can't fill the endpoint's memory."""

import pytest

import fdcomm
from fdcomm.limits import MIB

from ..support import running
from . import proc
from .rig import Sse, assert_serves, cap_memory

ALTERNATIVES = [[f"token{number}", -1.5] for number in range(20)]


def scored(request):
    for number in range(request.max_tokens):
        text = f"{request.prompt}{number} "
        entry = {"token": text, "logprob": -1.0, "top": ALTERNATIVES}
        yield fdcomm.Output("", text, logprobs=None if request.logprobs is None else [entry])


scored.capabilities = ["logprobs"]


@pytest.mark.parametrize("mode", ["per-worker"])
def test_128_choices_with_20_alternatives_and_the_largest_events(rig):
    tokens = rig.size(quick=20, full=800)  # of each choice
    with running(scored, rig.address, rig.mode, step_ms=10):
        web = rig.endpoint()
        before = proc.peak_memory(web.process.pid)
        cap_memory(web.process.pid, 400 * MIB)
        options = {"n": 128, "logprobs": 20, "max_streaming_response_tokens": 65536}
        events = 0
        received = 0
        for data in Sse(web, "p", tokens, **options):
            if data != "[DONE]":
                events += 1
                received += len(data["choices"][0]["logprobs"]["tokens"])
        grown = (proc.peak_memory(web.process.pid) - before) / MIB
        rig.record("growth of the endpoint, MiB (at most 128)", grown)
        assert received == 128 * tokens
        assert events > 128  # so they were not all held to the end
        assert grown < 128
        assert_serves(web)
