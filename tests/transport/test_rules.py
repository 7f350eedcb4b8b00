"""Single rules of the engine's side, with no socket and no clock."""

import json

import pytest

from fdcomm import EngineError, Output, Request
from fdcomm.limits import BATCH_BYTES, FAILING_AFTER, FAILING_FOR, REMEMBERED_IDS, Limits
from fdcomm.rows import output_of
from fdcomm.transport import wire
from fdcomm.transport.caller_side.receiver import Receiver
from fdcomm.transport.caller_side.stream import Reader
from fdcomm.transport.clock import PatientClock
from fdcomm.transport.engine_side.dispatcher import Dispatcher

from ..outputs import step_of
from .routes import NoSockets


class Bench(NoSockets):
    """A dispatcher, with a list in place of its sockets."""

    def __init__(self, mode="per-worker", aggregate=False, **limits):
        self.mode = mode
        self.sent = []
        self.blocked = set()
        self.n = 0
        self.engine = Dispatcher(mode, Limits(**limits), self, aggregate=aggregate)
        self.cache = self.engine.cache

    def route(self, name, frames):
        if name in self.blocked:
            return False
        self.last_frames = len(frames)
        self.sent.append(json.loads(b"".join(frames)))
        return True

    def tell(self, kind, who="a", now=0, **fields):
        self.n += 1
        header = {"from": who, "n": self.n, "mode": self.mode, "epoch": self.engine.epoch}
        frame = wire.encode(kind, {**header, **fields})
        self.engine.handle(wire.decode(frame, wire.UP), frame, now)

    def start(self, request_id, who="a", limit=1000, group=None, **fields):
        request = {"group": group}
        self.tell("submit", who, stream=f"{request_id}#1", limit=limit, request=request, **fields)
        taken = self.engine.take()
        return taken and taken[0]

    def publish(self, outputs, now):
        self.engine.publish(step_of(outputs), now)

    def take(self, kind, now=0):
        self.engine.flush(now)
        messages = self.sent
        self.sent = []
        return [message for message in messages if message["type"] == kind]

    def errors(self):
        ended = [pair for status in self.take("status") for pair in status["ended"].items()]
        return {key: ending["error"]["type"] for key, ending in ended if "error" in ending}

    def fail(self, count, now=0, group=None):
        for _ in range(count):
            request_id = self.start(f"failed{self.n}", group=group)
            self.publish([Output(request_id, error=EngineError("no"))], now)

    def is_failing(self, now=0):
        self.tell("sync", want={"long#1": [0, 9]}, now=now)
        return self.take("status", now)[-1]["failing"]

    def rows(self, now=0):
        return [
            row for message in self.take("out", now) for run in message["runs"] for row in run[2:]
        ]

    def outputs(self):
        return [output_of(wire.decode_row(json.dumps(row)), "x") for row in self.rows()]


@pytest.mark.parametrize("mode", ["per-query", "per-worker"])
def test_a_blocked_send_keeps_its_place_and_holds_up_nobody_else(mode):
    bench = Bench(mode)
    bench.start("x", "a")
    bench.start("y", "b")
    bench.blocked = {"a"}
    bench.publish([Output("x", "1"), Output("y", "2")], 0)
    assert bench.rows() == [["2", []]]
    bench.blocked = set()
    assert bench.rows(now=1) == [["1", []]]


def test_retries_back_off_to_a_bound(mode):
    bench = Bench(mode)
    now = 0
    waits = []
    bench.start("x")
    bench.blocked = {"a"}
    bench.publish([Output("x", "1")], 0)
    for _ in range(8):
        then = now
        now = bench.engine.flush(now)
        waits.append(round((now - then) * 1000))
    assert waits == [1, 2, 4, 8, 16, 32, 50, 50]


def test_an_ordinary_log_is_trimmed_as_it_is_read_and_a_kept_one_is_not():
    bench = Bench()
    bench.start("x")
    bench.start("k", keep=True)
    bench.publish([Output(name, "t") for name in "xk" * 10], 0)
    bench.tell("sync", want={"x#1": [7, 100], "k#1": [7, 100]})
    assert [len(bench.cache.logs[name].rows) for name in "xk"] == [3, 10]


def test_a_replay_comes_in_messages_of_bounded_size():
    bench = Bench()
    bench.start("x")
    bench.publish([Output("x", f"{n:<10000}") for n in range(200)], 0)
    messages = bench.take("out")
    assert max(len(json.dumps(message)) for message in messages) < 2.1 * BATCH_BYTES
    assert [
        int(row[0]) for message in messages for run in message["runs"] for row in run[2:]
    ] == list(range(200))


def test_over_budget_read_results_go_first_then_the_stream_with_most_unread_and_no_unread_one():
    bench = Bench(cache_bytes=30_000)
    for name in ("unread", "old", "new"):
        bench.start(name, keep=True, limit=0 if name == "unread" else 9)
        bench.publish([Output(name, "x" * 5000, finish_reason="stop")], 0)
        bench.rows()
        bench.tell("drop", drop=[f"{name}#1"])
    bench.start("hog")
    bench.start("modest")
    survivors = []
    for _ in range(30):
        bench.publish([Output("hog", "x" * 1000), Output("modest", "x")], 0)
        assert bench.cache.size <= 30_000
        survivors.append(" ".join(bench.cache.logs))
    assert list(dict.fromkeys(survivors)) == [
        "unread old new hog modest",
        "unread new hog modest",
        "unread hog modest",
        "unread modest",
    ]
    assert bench.errors() == {"hog#1": "Overloaded"}
    assert list(bench.cache.queue.cancelled) == ["hog"]


def test_as_unread_work_grows_submits_stop_then_starts_then_runs_and_reading_frees_them():
    bench = Bench(cache_bytes=80_000)
    bench.start("running", keep=True, limit=0)
    bench.tell("submit", stream="queued#1", limit=0, request={}, keep=True)

    def grow(size):
        bench.publish([Output("running", "x" * size)], 0)

    grow(28_000)
    bench.tell("submit", stream="late#1", limit=0, request={}, keep=True)
    assert bench.errors() == {"late#1": "Overloaded"}
    grow(5_000)
    assert bench.engine.take() is None
    assert bench.start("plain") == "plain"
    grow(5_000)
    assert list(bench.cache.queue.cancelled) == ["running"]
    bench.tell("attach", stream="running#2", start=0, limit=9)
    *outputs, ending = bench.rows()
    assert (len(outputs), ending[2]["error"]["type"]) == (3, "Overloaded")
    bench.tell("drop", drop=["running#2"])
    assert bench.engine.take()[0] == "queued"


def test_kept_and_plain_requests_take_turns():
    bench = Bench()
    for name in ("k1", "k2", "k3", "p1", "p2"):
        bench.tell("submit", stream=f"{name}#1", limit=1, request={}, keep=name[0] == "k")
    assert [name for name, _ in iter(bench.engine.take, None)] == ["k1", "p1", "k2", "p2", "k3"]


def test_the_choices_of_a_call_expire_together_counted_from_the_last_end():
    bench = Bench(result_ttl=10, lease=1000)
    for name in ("call-0", "call-1"):
        bench.start(name, keep=True, meta={"fdcomm_choices": 2})
        bench.tell("drop", drop=[f"{name}#1"])
    bench.publish([Output("call-0", finish_reason="stop")], 0)
    bench.engine.tidy(50)
    bench.publish([Output("call-1", finish_reason="stop")], 100)
    bench.engine.tidy(109)
    assert len(bench.cache.logs) == 2
    bench.engine.tidy(111)
    assert not bench.cache.logs


def test_a_flood_of_requests_is_refused_and_fails_none_that_runs():
    bench = Bench(cache_bytes=30_000)
    bench.start("running")
    bench.publish([Output("running", "x" * 3000)], 0)
    for n in range(100):
        bench.tell("submit", stream=f"q{n}#1", limit=1, request={})
    assert "running" in bench.cache.logs and 0 < len(bench.cache.queue) < 100
    assert bench.errors() == {f"q{n}#1": "Overloaded" for n in range(len(bench.cache.queue), 100)}


def test_a_silent_client_loses_its_ordinary_requests_but_not_the_kept():
    bench = Bench(lease=30)
    bench.start("x")
    bench.start("k", keep=True)
    bench.engine.tidy(29)
    assert set(bench.cache.logs) == {"x", "k"}
    bench.engine.tidy(31)
    assert (
        set(bench.cache.logs),
        list(bench.cache.queue.cancelled),
        bench.engine.peers,
    ) == (
        {"k"},
        ["x"],
        {},
    )
    assert bench.start("x") is None, "it must not run a second time"
    assert bench.errors() == {"x#1": "Expired"}


def test_a_kept_result_expires_counted_from_its_end():
    bench = Bench(result_ttl=10, lease=1000)
    bench.start("k", keep=True)
    bench.publish([Output("k", finish_reason="stop")], 100)
    bench.tell("drop", drop=["k#1"])
    bench.engine.tidy(109)
    assert "k" in bench.cache.logs
    bench.engine.tidy(111)
    assert (
        bench.cache.size == 0
        and bench.engine.metrics.samples()["fdcomm_results_expired_total"] == 1
    )


def test_subscriptions_to_unknown_ids_leave_nothing_behind_and_are_counted():
    bench = Bench()
    keys = [f"nope{n}#1" for n in range(500)]
    bench.tell("sync", want=dict.fromkeys(keys, [0, 9]), attach=keys)
    assert bench.errors() == dict.fromkeys(keys, "UnknownRequest")
    bench.tell("drop", drop=keys)
    peer = bench.engine.peers["a"]
    assert not (peer.cursors or peer.errors or peer.asked or peer.attaching)
    assert bench.engine.metrics.samples()["fdcomm_unknown_subscriptions_total"] == 500


def test_tombstones_and_uncollected_cancellations_are_bounded():
    bench = Bench()
    for n in range(REMEMBERED_IDS + 5):
        bench.start(f"r{n}")
        bench.tell("drop", drop=[f"r{n}#1"])
    assert len(bench.cache.queue.cancelled) == len(bench.cache._tombstones) == REMEMBERED_IDS


def test_a_second_submitter_of_an_id_neither_reads_nor_aborts_it():
    bench = Bench()
    bench.start("x", "a")
    assert bench.start("x", "b") is None
    assert bench.errors() == {"x#1": "InvalidRequest"}
    bench.tell("drop", "b", drop=["x#1"])
    bench.publish([Output("x", "1")], 0)
    assert [message["to"] for message in bench.take("out")] == ["a"]


def test_a_per_step_engine_changes_hands_only_when_the_holder_is_unreachable():
    bench = Bench("per-step")
    bench.start("x", "a")
    assert bench.start("y", "b") is None
    assert [message["error"]["type"] for message in bench.take("refuse")] == ["Busy"]
    bench.blocked = {"a"}
    assert bench.start("y", "b") == "y"
    assert list(bench.cache.queue.cancelled) == ["x"]


@pytest.mark.parametrize(
    "fields, words", [({"v": 2}, "version 1"), ({"mode": "per-query"}, "per-worker")]
)
def test_another_version_or_mode_is_refused_by_name(fields, words):
    bench = Bench()
    bench.tell("sync", want={}, **fields)
    assert words in bench.take("refuse")[0]["error"]["message"]
    assert not bench.engine.peers


def test_clients_are_bounded():
    bench = Bench(max_clients=2)
    for who in "abc":
        bench.tell("sync", who, want={})
    assert [(message["to"], message["error"]["type"]) for message in bench.take("refuse")] == [
        ("c", "Overloaded")
    ]


def test_aggregation_loses_no_text_token_logprob_extra_or_error():
    def token(n, **parts):
        return Output(
            "x",
            str(n),
            [n],
            logprobs=[{"token": str(n), "logprob": -n, "top": []}],
            reasoning="r",
            **parts,
        )

    bench = Bench(aggregate=True)
    bench.start("x")
    outputs = [
        token(0),
        token(1),
        token(2, extra={"k": 1}),
        token(3),
        token(4),
        token(5, error=EngineError("late")),
    ]
    bench.publish(outputs, 0)
    got = bench.outputs()
    assert [(each.text, each.token_ids, each.count, each.reasoning) for each in got[:3]] == [
        ("01", [0, 1], 2, "rr"),
        ("2", [2], 1, "r"),
        ("345", [3, 4, 5], 3, "rrr"),
    ]
    assert [entry["logprob"] for each in got[:3] for entry in each.logprobs] == [
        0,
        -1,
        -2,
        -3,
        -4,
        -5,
    ]
    assert (got[1].extra, str(got[3].error)) == ({"k": 1}, "late")
    assert outputs[0] == token(0), "the caller's objects must not change"


def test_the_clock_leaves_out_a_pause_of_its_own_process(monkeypatch):
    real = [100.0]
    monkeypatch.setattr(
        "fdcomm.transport.clock.time", type("time", (), {"monotonic": lambda: real[0]})
    )
    clock = PatientClock(longest_gap=0.5)
    readings = []
    for step in (0.25, 60, 0.25):
        real[0] += step
        readings.append(clock.tick())
    assert readings == [0.25, 0.75, 1.0]


def test_groups_take_turns_in_the_queue_and_other_requests_keep_their_order():
    bench = Bench()
    for request_id in ("g0", "g1", "g2", "a", "b"):
        request = {"group": "g" if request_id.startswith("g") else None}
        bench.tell("submit", stream=f"{request_id}#1", limit=1, request=request)
    order = [request_id for request_id, _ in iter(bench.engine.take, None)]
    assert order == ["g0", "a", "b", "g1", "g2"]


def test_a_kept_request_that_is_read_as_it_comes_outlasts_a_stalled_one():
    bench = Bench(cache_bytes=30_000)
    bench.start("prompt", keep=True)
    bench.start("stalled", limit=1)
    while len(bench.cache.logs) == 2:
        bench.publish([Output("prompt", "x" * 1000), Output("stalled", "x" * 300)], 0)
    assert list(bench.cache.logs) == ["prompt"]


def test_a_departed_client_gives_up_its_place_unless_it_is_owed_something():
    bench = Bench(max_clients=2)
    bench.start("running", "owed")
    bench.start("finished", "done")
    bench.publish([Output("finished", finish_reason="stop")], 0)
    bench.engine.flush(0)
    bench.blocked = {"owed", "done"}
    bench.tell("sync", "new", want={})
    assert list(bench.engine.peers) == ["owed", "new"]


@pytest.mark.parametrize("links_can_break", [False, True])
def test_a_silent_client_may_come_back_for_its_last_outputs_if_links_can_break(links_can_break):
    bench = Bench()
    bench.links_can_break = links_can_break
    bench.start("x")
    bench.publish([Output("x", finish_reason="stop")], 0)
    bench.engine.flush(0)
    bench.blocked = {"a"}
    bench.engine.tidy(10)
    assert ("x" in bench.cache.logs) == links_can_break


@pytest.mark.parametrize("minor, frames", [({}, 1), ({"minor": 1}, 4)])
def test_a_long_message_goes_in_pieces_only_to_a_client_that_can_join_them(minor, frames):
    bench = Bench()
    bench.tell("sync", want={}, **minor)
    bench.start("x")
    bench.publish([Output("x", "t" * 100_000)], 0)
    assert bench.rows() == [["t" * 100_000, []]]
    assert bench.last_frames == frames


def three_kept_choices():
    bench = Bench()
    ids = [f"cmpl-{'0' * 32}-{number}" for number in range(3)]
    for request_id in ids:
        bench.start(request_id, keep=True, meta={"fdcomm_choices": 3})
    bench.tell("bye")
    return bench, ids


@pytest.mark.parametrize("failure", [{"error": EngineError("why")}, {"extra": object()}])
def test_a_kept_choice_that_fails_stops_the_others_of_its_call_though_nobody_reads(failure):
    bench, ids = three_kept_choices()
    bench.publish([Output(ids[1], **failure)], 0)
    assert {ids[0], ids[2]} <= set(bench.cache.queue.cancelled)
    errors = [log.ending["error"] for log in bench.cache.logs.values()]
    assert errors == [errors[1]] * 3


def test_what_an_outputs_own_code_raises_is_not_marked_as_fit_for_http_callers():
    class Tensor:
        def tolist(self):
            raise RuntimeError("a password")

    bench = Bench()
    bench.start("x")
    bench.publish([Output("x", embedding=Tensor())], 0)
    assert bench.cache.logs["x"].ending["error"]["code"] == "RuntimeError"


def test_an_error_after_a_choices_end_stops_nothing():
    bench, ids = three_kept_choices()
    late = Output(ids[1], error=EngineError("why"))
    bench.publish([Output(ids[1], finish_reason="stop"), late], 0)
    assert bench.cache.queue.running == {ids[0], ids[2]}


@pytest.mark.parametrize("said", [{"text": "a"}, {"token_ids": [1]}, {"reasoning": "hm"}])
def test_what_comes_with_an_error_is_sent_ahead_of_it(said):
    bench = Bench()
    bench.start("x")
    bench.publish([Output("x", error=EngineError("why"), **said)], 0)
    first, last = bench.outputs()
    assert first == Output("x", **said)
    assert str(last.error) == "why"


def test_an_unknown_id_counts_once_though_two_syncs_ask_for_it():
    bench = Bench()
    for _ in range(2):
        bench.tell("sync", want={"x#1": [0, 9]}, attach=["x#1"])
        assert bench.errors() == {"x#1": "UnknownRequest"}
    assert bench.engine.metrics.samples()["fdcomm_unknown_subscriptions_total"] == 1


def test_the_choices_of_one_call_count_as_one_failure():
    bench = Bench()
    bench.fail(32, group="call")
    bench.fail(FAILING_AFTER - 2)
    assert not bench.is_failing()
    bench.fail(1)
    assert bench.is_failing()


def test_one_exception_that_fails_a_whole_batch_counts_as_one_failure():
    bench = Bench()
    error = EngineError("the step raised")
    batch = [bench.start(f"r{n}") for n in range(2 * FAILING_AFTER)]
    bench.publish([Output(request_id, error=error) for request_id in batch], 0)
    assert not bench.is_failing()


def test_an_output_of_any_request_ends_the_count_of_failures():
    bench = Bench()
    bench.start("long")
    bench.fail(FAILING_AFTER)
    assert bench.is_failing()
    bench.publish([Output("long", "t")], 0)
    bench.fail(FAILING_AFTER - 1)
    assert not bench.is_failing()


def test_failing_ends_with_time_and_one_more_failure_renews_it():
    bench = Bench()
    bench.fail(FAILING_AFTER)
    assert bench.is_failing(FAILING_FOR - 1)
    assert not bench.is_failing(FAILING_FOR + 1)
    bench.fail(1, now=100)
    assert bench.is_failing(100 + FAILING_FOR - 1)
    assert not bench.is_failing(100 + FAILING_FOR + 1)


def test_a_late_status_of_the_old_engine_fails_no_stream_of_the_new_one():
    def status(epoch, n):
        return {"epoch": epoch, "n": n, "sent": {}, "ended": {}, "unknown": [], "meta": {}}

    receiver = Receiver("a", lambda message: None)
    receiver.sync()
    receiver.sync()
    receiver.on_status(status("new", 1))
    reader = Reader("x", 1, 0, wire.submit(Request("x")), None, None)
    receiver.open(reader)
    receiver.on_status(status("old", 2))
    assert (receiver.epoch, reader.ended) == ("new", False)
