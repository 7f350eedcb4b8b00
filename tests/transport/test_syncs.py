"""When a client syncs: less while every stream flows, unless the engine holds much for it."""

import pytest

import fdcomm
from fdcomm import Output
from fdcomm.limits import UNSYNCED_BYTES, Limits
from fdcomm.transport.caller_side.health import Health

from ..support import PATIENCE, PATIENT, wait_until
from .test_rows import opened

TICK = 1000  # seconds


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


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_short_lease_is_renewed_in_time(is_busy):
    health = Health("address", Limits(), str)
    health.on_status({"lease": 0.4})
    assert health.routine_sync_interval(is_busy) == 0.1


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
            assert session._tick(before + later) == TICK  # it rests longer only when idle
            has_synced = session._synced_at != before
        session._uplink.flush()
        return has_synced


@pytest.fixture
def by_hand(ipc, mode):
    server = fdcomm.Server(ipc, mode, lease=100 * TICK)
    with server, fdcomm.Client(ipc, sync_interval=TICK, **PATIENT) as client:
        yield ByHand(server, client)


def test_one_stream_that_waits_brings_a_sync(by_hand):
    by_hand.step("a", "b")
    assert not by_hand.syncs_at_a_tick()
    by_hand.step("a")
    assert by_hand.syncs_at_a_tick()


def test_streams_that_flow_sync_at_every_third_tick(by_hand):
    for ticks, syncs in (1, False), (2, False), (3, True):
        by_hand.step("a", "b")
        assert by_hand.syncs_at_a_tick(later=ticks * TICK) == syncs


def test_large_outputs_that_flow_are_freed_at_the_next_tick(by_hand):
    by_hand.step("a" * UNSYNCED_BYTES, "b")
    assert by_hand.server.metrics()["fdcomm_cache_bytes"] > UNSYNCED_BYTES
    assert by_hand.syncs_at_a_tick()
    wait_until(lambda: by_hand.server.metrics()["fdcomm_cache_bytes"] < UNSYNCED_BYTES)
    by_hand.step("a", "b")
    assert not by_hand.syncs_at_a_tick()
