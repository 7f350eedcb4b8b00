"""A call with many choices takes turns with other calls, and with itself."""

import time

import pytest

from ..engines import counted
from ..support import PATIENCE, streamed_text, wait_until
from .rig import SOAK, one_mode

STEP_MS = 20
BATCH = 256


def texts_of(answer):
    status, body = answer
    assert status == 200, body
    return [choice["text"] for choice in body["choices"]]


@pytest.mark.parametrize("mode", ["per-worker"])
def test_a_short_call_waits_one_turn_behind_2048_choices(rig):
    tokens = rig.size(4, 50)
    web = rig.serve("--max-batch", BATCH, "--step-ms", STEP_MS)

    def enqueue(choices, **body):
        """The engine is blocked meanwhile, so its queue only grows."""
        expected = web.metrics()["fdcomm_requests_waiting"] + choices
        call = rig.background(web.complete, **body)
        wait_until(lambda: web.metrics()["fdcomm_requests_waiting"] == expected, "it to queue")
        return call

    # One request holds the engine while the large call queues, and another once that call runs.
    rig.background(web.complete, prompt="first", max_tokens=3, trick="block")
    rig.wait_for("blocked")
    enqueue(1, prompt="second", max_tokens=3, trick="block")
    large = enqueue(2048, prompt=["large"] * 16, n=128, max_tokens=tokens)
    rig.unblock()
    wait_until(lambda: len(rig.journal("blocked")) == 2, "the engine to block again")
    ahead = len(rig.journal("added"))
    assert "large" in rig.journal("added")

    short = enqueue(1, prompt="short", max_tokens=1)
    turn = tokens * STEP_MS / 1000
    with rig.within(turn + 0.5, "a one-token call behind 2,048 choices"):
        rig.unblock()
        assert texts_of(short.result(PATIENCE)) == ["short0 "]
    assert rig.journal("added").index("short") - ahead <= BATCH
    assert texts_of(large.result(PATIENCE)) == [counted("large", tokens)] * 2048


@one_mode("per-query")
def test_a_call_that_makes_progress_is_not_stalled_by_its_own_queued_choices(rig):
    stall_timeout = 3 if SOAK else 1.5
    tokens = 15 if SOAK else 7
    web = rig.serve("--max-batch", 2, "--step-ms", STEP_MS, "--stall-timeout", stall_timeout)
    began = time.monotonic()
    whole = rig.background(web.complete, prompt="whole", n=16, max_tokens=tokens)
    chunks = web.stream(prompt="streamed", n=16, max_tokens=tokens)

    assert chunks[-1] == "[DONE]"
    for index in range(16):
        assert streamed_text(chunks, index) == counted("streamed", tokens)
    assert texts_of(whole.result(PATIENCE)) == [counted("whole", tokens)] * 16
    assert time.monotonic() - began > 1.2 * stall_timeout, "no choice had to wait that long"
