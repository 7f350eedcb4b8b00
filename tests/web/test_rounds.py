"""Events are formatted as they arrive, and written when the Client's thread ends its round."""

import queue

import pytest

from fdcomm import Output
from fdcomm.limits import Limits
from fdcomm.transport.caller_side.rounds import one_round
from fdcomm.web.call import Visit
from fdcomm.web.chunks import ChunkStream
from fdcomm.web.completions import Completion

from ..support import PATIENCE, in_background, wait_until


class Sleeper:
    """A stream of two choices, whose own thread has gone to sleep."""

    def __init__(self, keepalive):
        call = Completion(model="m")
        requests = call.read({"prompt": "p", "n": 2, "stream": True}, Limits())
        self.reply = ChunkStream(call, requests, lambda: True, Visit(keepalive=keepalive))
        self.direct = []
        self.reply.direct_write = lambda data: self.direct.append(data) or True
        self.blocking = queue.Queue()
        self.thread = in_background(lambda: [self.blocking.put(data) for data in self.reply])
        wait_until(lambda: self.reply._asleep)


@pytest.fixture
def sleeper(request):
    sleeper = Sleeper(keepalive=getattr(request, "param", None))
    yield sleeper
    sleeper.reply.close()
    sleeper.thread.result(PATIENCE)


def test_a_rounds_events_leave_in_one_write_at_its_end(sleeper):
    with one_round():
        sleeper.reply.on_outputs(0, [Output("r", "a")])
        sleeper.reply.on_outputs(1, [Output("r", "b")])
        assert sleeper.direct == []
    assert [data.count(b"data: ") for data in sleeper.direct] == [2]


def test_a_backend_that_knows_no_rounds_has_each_event_written_at_once(sleeper):
    sleeper.reply.on_outputs(0, [Output("r", "a")])
    assert len(sleeper.direct) == 1


@pytest.mark.parametrize("sleeper", [0.02], indirect=True)
def test_a_keepalive_that_falls_due_within_a_round_takes_the_events_along(sleeper):
    def deliver_if_asleep():
        with sleeper.reply._lock:
            if sleeper.reply._asleep:
                sleeper.reply.on_outputs(0, [Output("r", "a")])
                return True

    with one_round():
        wait_until(deliver_if_asleep)
        wait_until(lambda: b'"text":"a"' in sleeper.blocking.get(timeout=PATIENCE))
    assert sleeper.direct == []
