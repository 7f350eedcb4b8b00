"""The rules of restarting, with no process and no clock."""

from types import SimpleNamespace

import pytest

from fdcomm import Error
from fdcomm.commands import places
from fdcomm.commands.black_box import Findings
from fdcomm.commands.places import MOST_DEATHS, MOST_DEATHS_AT_WORK, STEADY_AFTER, Place


class PretendChild:
    def __init__(self, name, command, args):
        self.args = args
        self.said = {"ready": True}
        self.status = None
        self.findings = Findings(False, [], "")
        self.is_ready = True

    def poll(self):
        return self.status

    def kill(self):
        self.status = -9

    def how_it_ended(self):
        return "was killed"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(places, "time", clock)
    return clock


@pytest.fixture
def place(monkeypatch, clock):
    monkeypatch.setattr(places, "Child", PretendChild)
    directory = SimpleNamespace(path="/private", is_intact=lambda: True)
    return Place("engine", "engine", {}, directory)


@pytest.fixture
def die(place, clock):
    def die(times=1, finished=False, running=(), after=0, may_give_up=True):
        for _ in range(times):
            child = place.child
            place.tend(may_give_up)
            clock.now += after
            child.findings = Findings(finished, list(running), "")
            child.kill()
            place.tend(may_give_up)
            clock.now += places.LONGEST_BACK_OFF
            place.tend(may_give_up)
            assert place.child is not child

    return die


@pytest.mark.parametrize(("running", "most"), [([], MOST_DEATHS), (["id"], MOST_DEATHS_AT_WORK)])
def test_it_gives_up_at_the_end_of_a_row_of_deaths(die, running, most):
    die(most - 1, running=running)
    with pytest.raises(Error, match=f"died {most} times in a row"):
        die(running=running)


@pytest.mark.parametrize("good_life", [{"finished": True}, {"after": STEADY_AFTER + 1}])
def test_a_finished_request_or_steady_service_ends_the_row(die, good_life):
    die(MOST_DEATHS - 1)
    die(**good_life)
    die(MOST_DEATHS - 2)
    with pytest.raises(Error):
        die()


def test_it_keeps_trying_while_another_replica_serves(die):
    die(2 * MOST_DEATHS_AT_WORK, may_give_up=False)
    with pytest.raises(Error):
        die()


def test_only_an_unbroken_spell_of_bad_health_kills(place, clock):
    for is_healthy in (False, False, True, False, False):
        place.note_health(is_healthy, patience=10)
        clock.now += 9
    assert place.child.status is None
    place.note_health(False, patience=10)
    assert place.child.status == -9
