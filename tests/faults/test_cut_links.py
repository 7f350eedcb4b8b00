"""TCP links are cut again and again, in either direction, mid-message too."""

import itertools
import random
import threading

from ..engines import counted
from ..support import MODES, PATIENCE, text_of, total, wait_until
from .relay import Cut
from .rig import SOAK, Sse, cases, one_mode

READERS = 8


def cuts(proxy, seed):
    """Every link in both directions, then again in another order."""
    rng = random.Random(seed)
    places = list(itertools.product(proxy.targets, (True, False)))
    for number in itertools.count():
        if number % len(places) == 0:
            rng.shuffle(places)
        port, inward = places[number % len(places)]
        is_silent = number % 25 == 2  # rarely, as silence takes long to notice
        way = "silence" if is_silent else rng.choice(["close", "reset"])
        yield Cut(port, inward, way, share=rng.random())


def read_through_cuts(rig, proxy, read, least_cuts, least_tokens):
    """Readers make one request after another, so submits and endings are cut as well as tokens."""
    finished = {}  # each request's prompt, and its number of tokens
    enough = threading.Event()

    def keep_reading(reader):
        rng = random.Random(reader)
        for number in itertools.count():
            prompt = f"r{reader}n{number}-"
            tokens = rng.choice([1, 10, 100, 600])  # a window is 256
            assert read(prompt, tokens) == counted(prompt, tokens)
            finished[prompt] = tokens
            if enough.is_set():
                return

    def wait_for_one_more():
        before = len(finished)

        def has_news():
            return len(finished) > before or any(reader.done() for reader in readers)

        wait_until(has_news, "a request to finish")
        for reader in readers:
            assert not reader.done(), reader.result()

    readers = [rig.background(keep_reading, reader) for reader in range(READERS)]
    try:
        for cut in itertools.islice(cuts(proxy, rig.mode), least_cuts):
            wait_for_one_more()  # or the cuts would add up to one long outage
            proxy.cut(cut)
        while sum(finished.copy().values()) < least_tokens:
            wait_for_one_more()
    finally:
        enough.set()
    for reader in readers:
        reader.result(PATIENCE)
    assert sorted(rig.journal("added")) == sorted(finished)  # none ran twice
    rig.record("total of cuts", least_cuts)
    rig.record("total of tokens through cuts", sum(finished.values()))


@cases("mode", ["per-query", "per-step"], full=MODES)  # the next test is per-worker
def test_streams_are_whole_and_run_once_however_links_are_cut(rig):
    rig.shrink(grace=PATIENCE)
    proxy, replies = rig.engine_behind_proxy("--step-ms", 1)
    client = rig.client(**replies)

    def read(prompt, tokens):
        return text_of(client.generate(prompt, max_tokens=tokens, timeout=PATIENCE))

    read_through_cuts(rig, proxy, read, rig.size(8, 334), rig.size(1000, 334_000))
    repairs = total(client.control("get_metrics"), "fdcomm_rewinds_total")
    rig.record("total of losses repaired", repairs)
    assert repairs or SOAK < 1, "no cut lost anything, so the run proves little"


@one_mode("per-worker")
def test_http_streams_are_whole_however_the_encrypted_links_behind_them_are_cut(rig):
    rig.shrink(grace=PATIENCE)
    env = {"FDCOMM_SECRET": "open sesame"}
    proxy, replies = rig.engine_behind_proxy("--step-ms", 1, env=env)
    flags = ["--reply-bind", replies["reply_bind"], "--reply-address", replies["reply_address"]]
    web = rig.endpoint(*flags, env=env)

    def read(prompt, tokens):
        return Sse(web, prompt, tokens).text()

    read_through_cuts(rig, proxy, read, least_cuts=rig.size(6, 30), least_tokens=0)
