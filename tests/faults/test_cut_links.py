"""TCP links are cut again and again, in either direction, mid-message too."""

import itertools
import random
import threading

from ..engines import counted
from ..support import PATIENCE, text_of, wait_until
from .proxy import WAYS, Cut
from .rig import SOAK, Sse, one_mode, total

READERS = 8


def cuts(proxy, seed):
    """Every link in both directions, then again in another order. Silence is rare, as it takes a second to notice."""
    rng = random.Random(seed)
    places = list(itertools.product(proxy.targets, (True, False)))
    for number in itertools.count():
        if number % len(places) == 0:
            rng.shuffle(places)
        way = "silence" if number % 25 == 2 else rng.choice(WAYS[:2])
        yield Cut(*places[number % len(places)], way, rng.random())


def read_through_cuts(rig, proxy, read, least_cuts, least_tokens):
    """Readers make one request after another, so that submits and endings are cut as well as tokens."""
    finished, enough = [], threading.Event()

    def keep_reading(reader):
        rng = random.Random(reader)
        for number in itertools.count():
            prompt, tokens = (
                f"r{reader}n{number}-",
                rng.choice([1, 10, 100, 600]),
            )  # a window is 256
            assert read(prompt, tokens) == counted(prompt, tokens)
            finished.append((prompt, tokens))
            if enough.is_set():
                return

    def wait_for_more(than):
        wait_until(
            lambda: len(finished) > than or any(each.done() for each in readers),
            "a request to finish",
        )
        for reader in readers:
            assert not reader.done(), reader.result()

    readers = [rig.background(keep_reading, reader) for reader in range(READERS)]
    try:
        for cut in itertools.islice(cuts(proxy, rig.mode), least_cuts):
            wait_for_more(len(finished))  # or the cuts would add up to one long outage
            proxy.cut(cut)
        while sum(tokens for _, tokens in finished) < least_tokens:
            wait_for_more(len(finished))
    finally:
        enough.set()
    for reader in readers:
        reader.result(PATIENCE)
    assert sorted(rig.journal("added")) == sorted(
        prompt for prompt, _ in finished
    )  # none ran twice
    rig.record("total of cuts", least_cuts)
    rig.record("total of tokens through cuts", sum(tokens for _, tokens in finished))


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
    web = rig.endpoint(
        "--reply-bind", replies["reply_bind"], "--reply-address", replies["reply_address"], env=env
    )
    read_through_cuts(
        rig, proxy, lambda prompt, tokens: Sse(web, prompt, tokens).text(), rig.size(6, 30), 0
    )
