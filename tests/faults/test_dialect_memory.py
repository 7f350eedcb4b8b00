"""FastDeploy's wire has no window, so a reader that stalls must be stopped by the budget."""

import contextlib
import signal

import pytest

from fdcomm.limits import MIB

from ..compat.conftest import name  # noqa: F401
from ..compat.support import LARGE_TOKEN
from ..support import Process, tcp_address, wait_until
from . import proc
from .rig import SOAK, Sse, cap_memory, one_mode

BUDGET = (64 if SOAK else 4) * MIB
WINDOW = 256 if SOAK else 16


@one_mode("per-worker")
@pytest.mark.parametrize("stalled", ["reader", "endpoint"] if SOAK else ["reader"])
def test_large_tokens_that_are_not_read_fail_at_the_budget(rig, name, stalled):  # noqa: F811
    address = tcp_address() if rig.mode == "per-step" else name
    flags = ["--dialect", "fastdeploy", "--mode", rig.mode, "--cache-bytes", BUDGET]
    model = ["--engine", "tests.compat.support:large", "--step-ms", 1]
    endpoint_flags = ["--port", 0, "--window", WINDOW, "--grace", 30, "--tokenizer", "none"]
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(Process("engine", "--bind", address, *model, *flags))
        endpoint = stack.enter_context(
            Process("http", "--connect", address, *endpoint_flags, *flags)
        )
        engine.ready()
        web = endpoint.http().wait_healthy()
        assert web.complete(prompt="warm", max_tokens=1)[0] == 200
        before = {process: proc.memory(process.pid) for process in (engine, endpoint)}
        for process in before:
            cap_memory(process.pid, 4 * BUDGET + 128 * MIB)

        stream = Sse(web, "stalled")
        if stalled == "endpoint":
            endpoint.signal(signal.SIGSTOP)
        wait_until(lambda: "stalled has ended" in engine.output, "the request to be given up")
        endpoint.signal(signal.SIGCONT)

        *chunks, last = stream
        assert "cache_bytes" in last["error"]["message"]
        assert all(chunk["choices"][0]["text"] == LARGE_TOKEN for chunk in chunks)
        assert web.complete(prompt="next", max_tokens=1)[0] == 200
        for process, side in ((engine, "engine"), (endpoint, "endpoint")):
            growth = proc.peak_memory(process.pid) - before[process]
            rig.record(f"growth of the {side}, MiB (budget {BUDGET // MIB})", growth / MIB)
            assert growth < 2 * BUDGET + 32 * MIB
