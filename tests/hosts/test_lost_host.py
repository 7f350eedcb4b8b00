"""An endpoint with retries loses a whole engine host: no process says goodbye, no packet comes."""

import contextlib
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..failover.support import MISMATCHES, RETRIES
from ..support import PATIENCE, Http, streamed_text, wait_until
from .network import Host

FRONT_END = "10.0.0.1"
ENGINES = ["10.0.0.2", "10.0.0.3"]
STREAMS = 32
BODY = {"prompt": "a", "seed": 0, "max_tokens": 200}


def start(host, *arguments):
    return host.start(sys.executable, "-m", "fdcomm", *arguments, env={"FDCOMM_SECRET": "shared"})


def start_engine(host, mode):
    engine = ("--engine", "tests.failover.support:Cycling", "--step-ms", 20)
    return start(host, "engine", "--bind", "tcp://0.0.0.0:9000", "--mode", mode, *engine)


@pytest.mark.parametrize("reboots", [False, True], ids=["comes back", "reboots"])
def test_every_stream_is_whole_when_an_engines_host_is_lost(mode, reboots):
    assert shutil.which("nft"), "install nftables, iproute2 and util-linux"
    with contextlib.ExitStack() as stack:
        front_end = stack.enter_context(contextlib.closing(Host()))
        front_end.make_switch(FRONT_END)
        hosts = []
        engines = []
        flags = ["--retries", 1]
        for address in ENGINES:
            host = stack.enter_context(contextlib.closing(Host()))
            front_end.plug_in(host, address)
            hosts.append(host)
            engines.append(stack.enter_context(start_engine(host, mode)))
            flags += ["--connect", f"tcp://{address}:9000"]
        stack.enter_context(start(front_end, "http", *flags)).wait_for("serving on")
        stack.enter_context(front_end.entered())
        http = Http(8000)
        wait_until(lambda: http.metrics()["fdcomm_engines_up"] == 2)
        _, unharmed = http.complete(**BODY)

        threads = stack.enter_context(ThreadPoolExecutor(STREAMS))
        streams = [threads.submit(http.stream, **BODY) for _ in range(STREAMS)]
        wait_until(lambda: http.metrics()["fdcomm_requests_running"] == STREAMS)
        with hosts[0].cut_off() as packets_lost:
            if reboots:
                engines[0].signal(signal.SIGKILL)
            wait_until(lambda: http.metrics()[RETRIES])
            assert http.complete(prompt="a", max_tokens=2)[0] == 200
            assert packets_lost()
        if reboots:
            stack.enter_context(start_engine(hosts[0], mode))

        for stream in streams:
            chunks = stream.result(PATIENCE)
            assert (streamed_text(chunks), chunks[-1]) == (unharmed["choices"][0]["text"], "[DONE]")
        wait_until(lambda: http.metrics()["fdcomm_engines_up"] == 2)
        wait_until(lambda: http.metrics()["fdcomm_requests_running"] == 0)
        assert 0 < http.metrics()[RETRIES] < STREAMS
        assert http.metrics()[MISMATCHES] == 0
