"""The commands, with real processes to kill and to measure."""

import contextlib
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fdcomm
from fdcomm.splitwise import Decode, Prefill, SplitNodes

from ..engines import counted
from ..faults.proc import peak_memory
from ..support import (
    PATIENCE,
    Process,
    events,
    in_background,
    serving,
    streamed_text,
    text_of,
    total,
    wait_until,
)
from .support import Counting, Node

ENGINE = ("--engine", "tests.splitwise.support:Counting")


def node(role, address, *flags):
    return Process("engine", "--role", role, "--bind", address, *ENGINE, *flags)


def test_serve_split_streams_resumes_and_traces():
    with Process("serve", "--split", "--port", 0, "--trace", *ENGINE) as process:
        http = process.http()
        assert http.health() == 200
        chunks = http.stream(prompt="private", max_tokens=5, resumable=True)
        with http.open("GET", f"/v1/streams/{chunks[0]['id']}") as response:
            assert streamed_text(data for _, data in events(response)) == counted("private", 5)
        assert streamed_text(chunks) == counted("private", 5)
        wait_until(lambda: http.metrics()["fdcomm_kv_blocks_used"] == 0)
        for line in (
            "prefill -> decode  prefill",
            "decode -> prefill  cache_sync",
            "prefill -> decode  decode",
        ):
            assert line in process.output
        assert "private" not in process.output
        process.signal(signal.SIGTERM)
        assert process.wait() == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serve", "--split", "--port", 0, "--engine", "tests.engines:count"], "can't be a"),
        (["http", "--port", 0, "--prefill", "ipc://IPC", "--decode", "ipc://IPC"], "given twice"),
        (
            [
                "complete",
                "a",
                "--connect",
                "ipc://IPC1",
                "--connect",
                "ipc://IPC2",
                "--reply-address",
                "ipc://IPC",
            ],
            "share",
        ),
    ],
)
def test_a_split_that_cannot_work_is_a_start_up_error(arguments, words, ipc):
    with Process(*(str(argument).replace("ipc://IPC", ipc) for argument in arguments)) as process:
        assert process.wait() == 1
        assert words in process.output
        assert "Traceback" not in process.output


class Recording(fdcomm.Client):
    """Knows which requests it has sent."""

    def __init__(self, address):
        super().__init__(address)
        self.sent = set()

    def generate(self, request, **arguments):
        stream = super().generate(request, **arguments)
        self.sent.add(request.prompt)
        return stream


def test_killing_a_node_of_either_role_under_load_fails_only_its_own_requests(ipc):
    names = ["prefill0", "decode0", "prefill1", "decode1"]
    with contextlib.ExitStack() as stack:

        def start(name):
            role = name[:-1]
            return stack.enter_context(node(role, ipc + name, "--step-ms", 20, "--kv-blocks", 6))

        processes = {name: start(name) for name in names}
        clients = {name: Recording(ipc + name) for name in names}
        prefill = [clients["prefill0"], clients["prefill1"]]
        decode = [clients["decode0"], clients["decode1"]]
        nodes = stack.enter_context(SplitNodes(prefill, decode))
        numbers = itertools.count()
        stop = threading.Event()
        failed = set()

        def work():
            while not stop.is_set():
                prompt = f"{next(numbers)}:"
                try:
                    stream = nodes.generate(prompt, max_tokens=5, timeout=PATIENCE)
                    assert text_of(stream) == counted(prompt, 5)
                except fdcomm.Unavailable:
                    failed.add(prompt)

        def load_until(condition):
            """Returns once every request has ended, so that each failure belongs to one kill."""
            stop.clear()
            with ThreadPoolExecutor(16) as pool:
                workers = [pool.submit(work) for _ in range(16)]
                try:
                    condition()
                finally:
                    stop.set()
            for worker in workers:
                worker.result()

        def gets_more_work(name):
            enough = len(clients[name].sent) + 10
            wait_until(lambda: len(clients[name].sent) > enough, f"{name} to get requests")

        def kill_and_replace(name):
            gets_more_work(name)
            processes[name].signal(signal.SIGKILL)
            processes[name].wait()
            processes[name] = start(name).ready()
            gets_more_work(name)

        wait_until(lambda: max(client.load() for client in clients.values()) == 0)
        failures = 0
        for name in ("prefill0", "decode1"):
            load_until(lambda name=name: kill_and_replace(name))
            assert failed <= clients[name].sent
            failures += len(failed)
            failed.clear()
            wait_until(
                lambda: nodes.control("get_metrics")["fdcomm_kv_blocks_used"] == 0,
                "the blocks to be free",
            )
        assert failures, "no kill hit a request"
        for one, other in (prefill, decode):
            assert not one.sent & other.sent


@pytest.mark.parametrize(("victim", "survivor"), [(Prefill, Decode), (Decode, Prefill)])
def test_a_death_after_the_reservation_gives_an_error_and_frees_the_survivors_blocks(
    ipc, victim, survivor
):
    prefill, decode = [fdcomm.Client(ipc + role, grace=0.2) for role in ("prefill", "decode")]
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(
            node(victim.name, ipc + victim.name, "--engine-arg", "held=a")
        )
        other = Node(survivor, Counting(held="a"), ipc + survivor.name, "per-worker")
        stack.callback(other.close)
        process.ready()
        nodes = stack.enter_context(SplitNodes([prefill], [decode]))
        http = stack.enter_context(serving(fdcomm.Pipeline(nodes))).wait_healthy()
        reply = in_background(http.complete, prompt="a")
        wait_until(lambda: http.metrics()["fdcomm_kv_blocks_used"] == 2)
        process.kill()
        assert reply.result(PATIENCE)[0] == 503
        wait_until(lambda: http.health() == 503)
        wait_until(other.is_idle)


@pytest.mark.skipif(
    not os.path.exists("/proc/self/status"), reason="it reads Linux's figure for peak memory"
)
def test_a_256_mib_hand_off_takes_little_extra_memory_and_holds_up_no_tokens(ipc):
    size = 256 * 2**20
    with contextlib.ExitStack() as stack:
        prefill = stack.enter_context(node("prefill", ipc + "p"))
        decode = stack.enter_context(node("decode", ipc + "d", "--step-ms", 1))
        processes = [prefill.ready(), decode.ready()]
        nodes = SplitNodes([fdcomm.Client(ipc + "p")], [fdcomm.Client(ipc + "d")])
        stack.enter_context(nodes)
        assert text_of(nodes.generate("warm", max_tokens=2)) == counted("warm", 2)
        peaks_before = [peak_memory(process.pid) for process in processes]

        others = []
        stack.enter_context(nodes.generate("other", max_tokens=10**6, on_outputs=others.extend))
        wait_until(lambda: others)
        large = in_background(text_of, nodes.generate("large", max_tokens=2, ballast=size))
        counts_meanwhile = set()
        while not large.done():
            received = total(nodes.control("get_node_metrics"), "fdcomm_bytes_received_total")
            if 2**20 < received < size:
                counts_meanwhile.add(len(others))
        assert large.result() == counted("large", 2)
        assert len(counts_meanwhile) > 1, "no token came meanwhile"
        for process, before in zip(processes, peaks_before):
            assert 0.9 * size < peak_memory(process.pid) - before < 1.5 * size
