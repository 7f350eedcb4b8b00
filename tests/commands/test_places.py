"""The rules of restarting, with no process and no clock."""

from types import SimpleNamespace

import pytest

from fdcomm import Error
from fdcomm.commands import places
from fdcomm.commands.endpoint import health_of
from fdcomm.limits import Limits

DRAIN = Limits.drain_timeout
BUSY = "failing with requests open"


class PretendChild:
    def __init__(self, name, command, args):
        self.args = args
        self.said = {}
        self.status = None
        self.is_ready = True
        self.orders = []

    def poll(self):
        return self.status

    def kill(self):
        self.orders.append("kill")

    def stop(self, drain_timeout):
        self.orders.append(drain_timeout)

    def how_it_ended(self):
        return "was killed"


@pytest.fixture
def place(monkeypatch):
    monkeypatch.setattr(places, "Child", PretendChild)
    return places.Place("engine", "engine", None)


class Killer:
    """Kills the place's child, on a clock that goes on from one death to the next."""

    def __init__(self, place):
        self.place = place
        self.now = 0

    def __call__(self, served_for=None, may_give_up=True):
        """Returns the seconds until the restart."""
        child = self.place.child
        if served_for is not None:
            child.said["ready"] = True
            self.now += served_for
        child.status = -9
        died_at = self.now
        while True:
            self.place.tend(self.now, may_give_up)
            if self.place.child is not child:
                return round(self.now - died_at, 1)
            self.now += 0.01


@pytest.fixture
def die(place):
    return Killer(place)


def test_restarts_back_off_and_it_gives_up_when_they_fail(die):
    assert [die(served_for=1), die(), die(), die()] == [0, 0.1, 0.2, 0.4]
    with pytest.raises(Error, match="died 5 times in a row"):
        die()


def test_crashes_after_getting_ready_never_end_serve(die):
    assert [die(served_for=0) for _ in range(50)] == [0, 0.1, 0.2, 0.4, 0.8] + [1.6] * 45


@pytest.mark.parametrize(("served_for", "next_gap"), [(29, 1.6), (31, 0.1)])
def test_the_back_off_starts_over_after_steady_service(die, served_for, next_gap):
    for _ in range(10):
        die(served_for=0)
    assert [die(served_for), die()] == [0, next_gap]


def test_it_keeps_trying_while_another_replica_serves(die):
    assert max(die(may_give_up=False) for _ in range(50)) == 1.6
    with pytest.raises(Error):
        die()


def orders_after(place, reports_by_second):
    for second, reports in enumerate(reports_by_second):
        place.watch_health(second, set(reports), patience=60)
    return place.child.orders


@pytest.mark.parametrize(
    ("reports_by_second", "orders"),
    [
        pytest.param([["stalled"]] * 61, ["kill"], id="stalled"),
        pytest.param([["stalled"]] * 60, [], id="not yet"),
        pytest.param([["frozen"]] * 61, ["kill"], id="frozen"),
        pytest.param([["failing"]] * 61 + [["draining"]] * 999, [DRAIN], id="failing"),
        pytest.param([["failing"]] * 61 + [["stalled"]] * 60, [DRAIN, "kill"], id="both"),
        pytest.param([[BUSY]] * 999, [], id="a request may be making progress"),
        pytest.param([[BUSY]] * 60 + [["failing"]], [DRAIN], id="its last request ends"),
        pytest.param([["failing"]] * 59 + [["fit"]] + [["failing"]] * 59, [], id="broken spell"),
        pytest.param([["frozen", "fit"]] * 999, [], id="one worker finds it well"),
        pytest.param([[]] * 999, [], id="no worker can tell"),
    ],
)
def test_only_an_unbroken_spell_of_bad_health_ends_an_engine(place, reports_by_second, orders):
    assert orders_after(place, reports_by_second) == orders


def test_an_engine_that_loads_is_left_alone(place):
    place.child.is_ready = False
    assert orders_after(place, [["frozen"]] * 999) == []


@pytest.mark.parametrize(
    ("vitals", "health"),
    [
        pytest.param({}, "fit", id="well"),
        pytest.param({"silent_for": 299}, "fit", id="a long step"),
        pytest.param({"up": 0, "silent_for": 301}, "stalled", id="stalled"),
        pytest.param({"failing": True}, "failing", id="failing"),
        pytest.param({"failing": True, "load": 1}, BUSY, id="failing and busy"),
        pytest.param({"up": 0, "failing": True}, "draining", id="draining"),
        pytest.param({"up": 0, "linked": False, "failing": True}, "frozen", id="out of reach"),
    ],
)
def test_how_a_worker_finds_an_engine(vitals, health):
    well = {"up": 1, "linked": True, "silent_for": 0, "failing": False}
    client = SimpleNamespace(vitals=lambda: {**well, **vitals}, limits=Limits())
    client.load = lambda: vitals.get("load", 0)
    assert health_of(client) == health
