"""GET /metrics"""

import re

import pytest

import fdcomm
from fdcomm.web.app import App, Incoming
from fdcomm.web.workers import SharedMetrics

from ..engines import count
from ..support import ROOT, events, running, wait_until
from .rig import NEVER, Raw, endpoint, post


@pytest.fixture
def used(ipc):
    """An endpoint that has served two calls, refused one and replayed one."""
    with running(count, ipc), endpoint(ipc) as web:
        web.complete(prompt="a b", max_tokens=3)
        web.complete(prompt=[])
        call_id = web.stream(prompt="a", max_tokens=4, resumable=True)[0]["id"]
        with web.open("GET", f"/v1/streams/{call_id}") as response:
            assert len(list(events(response))) == 5
        yield web


def test_the_figures_are_those_of_what_was_served(used):
    samples = used.metrics()
    expected = {
        'fdcomm_requests_total{outcome="success"}': 3,
        'fdcomm_requests_total{outcome="refused"}': 1,
        'fdcomm_requests_total{outcome="error"}': 0,
        'fdcomm_http_responses_total{status="200"}': 3,
        "fdcomm_prompt_tokens_total": 3,
        "fdcomm_completion_tokens_total": 7,
        "fdcomm_time_to_first_token_seconds_count": 2,
        "fdcomm_requests_submitted_total": 2,
        "fdcomm_requests_running": 0,
        "fdcomm_cached_requests": 1,
        "fdcomm_kv_blocks_used": 0,
        "fdcomm_admitted_calls": 0,
    }
    assert {name: samples[name] for name in expected} == expected
    assert samples["fdcomm_replays_total"] > 0


def test_prometheus_reads_them_and_the_manual_lists_each(used):
    parser = pytest.importorskip("prometheus_client.parser")
    with used.open("GET", "/metrics") as response:
        assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
        text = response.read().decode()
    families = list(parser.text_string_to_metric_families(text))
    kinds = {family.name: family.type for family in families}
    assert len(kinds) == len(families)
    assert set(kinds.values()) == {"counter", "gauge", "histogram"}
    assert (
        kinds["fdcomm_time_to_first_token_seconds"]
        == kinds["fdcomm_round_trip_seconds"]
        == "histogram"
    )
    manual = (ROOT / "docs" / "http.md").read_text()
    assert [name for name in re.findall(r"# TYPE (\w+)", text) if f"`{name}`" not in manual] == []


def test_the_gauges_rise_with_work_and_fall_when_it_is_aborted(start, puppet, quick_looks):
    web, body = start(max_concurrency=1), {"prompt": "p", "n": 2, "script": [NEVER]}

    def gauges():
        samples = web.metrics()
        return [
            samples[f"fdcomm_{name}"]
            for name in ("requests_running", "admitted_calls", "waiting_calls")
        ]

    with Raw(web, post(body)), Raw(web, post(body)):
        wait_until(lambda: gauges() == [2, 1, 1])
    wait_until(lambda: gauges() == [0, 0, 0])


def test_an_engine_that_is_slow_to_answer_shows_its_last_gauges_but_no_stale_counts():
    class Backend:
        replies = iter([{"fdcomm_requests_running": 2, "fdcomm_replays_total": 5}])
        metrics = dict

        def control(self, name, timeout):
            for reply in self.replies:
                return reply
            raise fdcomm.Timeout("a long step")

    app = App(fdcomm.Pipeline(Backend()))
    fresh, stale = (
        app.respond(Incoming("GET", "/metrics", {}, bytes, bool)).body for _ in range(2)
    )
    assert b"fdcomm_replays_total 5" in fresh
    assert b"fdcomm_replays_total" not in stale
    assert b"fdcomm_requests_running 2" in stale


def test_a_workers_replacement_inherits_its_counters_but_not_its_gauges(ipc_directory):
    first = SharedMetrics(ipc_directory, 0, lambda: {"a_total": 1, "busy": 1})
    SharedMetrics(ipc_directory, 1, lambda: {"a_total": 10, "busy": 10})
    assert first.samples() == {"a_total": 11, "busy": 11}
    SharedMetrics(ipc_directory, 1, lambda: {"a_total": 100, "busy": 100})
    assert first.samples() == {"a_total": 111, "busy": 101}
