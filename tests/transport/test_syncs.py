"""When a client syncs: not while every stream flows, unless the engine holds much for it."""

import pytest

import fdcomm
from fdcomm import Output
from fdcomm.limits import UNSYNCED_BYTES
from fdcomm.transport.caller_side import health

from ..support import PATIENCE, PATIENT, wait_until
from .test_rows import opened


def flow(receiver, reader):
    receiver.on_out([[reader.key, reader.next, ["a", []]]])


def test_a_sync_is_due_at_each_tick_since_which_a_stream_has_had_nothing():
    receiver, reader = opened()
    assert receiver.tick()  # its submit may have been lost
    flow(receiver, reader)
    assert [receiver.tick() for _ in range(3)] == [False, True, True]


def test_outputs_beyond_a_gap_are_no_flow():
    receiver, reader = opened()
    receiver.on_out([[reader.key, 1, ["b", []]]])
    assert receiver.tick()


def test_a_sync_is_due_until_the_engine_is_told_of_an_ending():
    receiver, reader = opened()
    receiver.on_out([[reader.key, 0, ["a", [], {"finish_reason": "stop"}]]])
    assert receiver.tick()
    receiver.sync()
    assert not receiver.tick()


class ByHand:
    """Two streams of a real client, whose own ticks are so rare that the test makes them all."""

    def __init__(self, server, client):
        self.server = server
        self.streams = [client.generate("p") for _ in range(2)]
        self.ids = [server.receive(PATIENCE).id for _ in self.streams]
        self.session = client._session()

    def step(self, *texts):
        self.server.send([Output(*pair) for pair in zip(self.ids, texts)])
        assert [next(stream).text for stream, _ in zip(self.streams, texts)] == list(texts)

    def syncs_at_a_tick(self, later=0):
        session = self.session
        wait_until(lambda: session._health.asked_at is None, "the last sync's answer")
        with session._lock:
            before = session._synced_at
            session._tick(before + later)
            has_synced = session._synced_at != before
        session._uplink.flush()
        return has_synced


@pytest.fixture
def by_hand(ipc, mode):
    limits = {"sync_interval": 1000, **PATIENT}
    with fdcomm.Server(ipc, mode) as server, fdcomm.Client(ipc, **limits) as client:
        yield ByHand(server, client)


def test_one_stream_that_waits_brings_a_sync(by_hand):
    by_hand.step("a", "b")
    assert not by_hand.syncs_at_a_tick()
    by_hand.step("a")
    assert by_hand.syncs_at_a_tick()


def test_streams_that_flow_still_renew_the_lease(by_hand):
    by_hand.step("a", "b")
    assert by_hand.syncs_at_a_tick(later=1.01 * health.ROUTINE_SYNC)


def test_large_outputs_that_flow_are_freed_at_the_next_tick(by_hand):
    by_hand.step("a" * UNSYNCED_BYTES, "b")
    assert by_hand.server.metrics()["fdcomm_cache_bytes"] > UNSYNCED_BYTES
    assert by_hand.syncs_at_a_tick()
    wait_until(lambda: by_hand.server.metrics()["fdcomm_cache_bytes"] < UNSYNCED_BYTES)
    by_hand.step("a", "b")
    assert not by_hand.syncs_at_a_tick()
