"""GET /metrics and GET /health"""

import re

import pytest

import fdcomm
from fdcomm.limits import Limits
from fdcomm.metrics import total
from fdcomm.web.access import Access
from fdcomm.web.app import App, Incoming

from ..engines import count
from ..support import ROOT, events, raw_post, running, wait_until
from .rig import NEVER, Raw, endpoint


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
        "fdcomm_admitted_calls": 0,
        "fdcomm_bodies_bytes": 0,
        "fdcomm_engines_up": 1,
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
    assert kinds["fdcomm_time_to_first_token_seconds"] == "histogram"
    assert kinds["fdcomm_round_trip_seconds"] == "histogram"
    manual = (ROOT / "docs" / "http.md").read_text()
    names = re.findall(r"# TYPE (\w+)", text)
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_the_gauges_rise_with_work_and_fall_when_it_is_aborted(start, scripted, quick_looks):
    web = start(max_concurrency=1)
    body = {"prompt": "p", "n": 2, "script": [NEVER]}

    def gauges():
        samples = web.metrics()
        names = ("requests_running", "admitted_calls", "waiting_calls")
        return [samples[f"fdcomm_{name}"] for name in names]

    with Raw(web, raw_post(body)), Raw(web, raw_post(body)):
        wait_until(lambda: gauges() == [2, 1, 1])
    wait_until(lambda: gauges() == [0, 0, 0])


def scrape(app):
    return app.respond(Incoming("GET", "/metrics", {}, list, bool)).body


def test_an_engine_that_is_slow_to_answer_shows_its_last_gauges_but_no_stale_counts():
    class Backend:
        replies = iter([{"fdcomm_requests_running": 2, "fdcomm_replays_total": 5}])
        metrics = dict
        limits = Limits()

        def vitals(self):
            return {"up": 1}

        def control(self, name, timeout):
            for reply in self.replies:
                return reply
            raise fdcomm.Timeout("a long step")

    app = App(fdcomm.Pipeline(Backend()), Access(), None)
    fresh = scrape(app)
    stale = scrape(app)
    assert b"fdcomm_replays_total 5" in fresh
    assert b"fdcomm_replays_total" not in stale
    assert b"fdcomm_requests_running 2" in stale


def test_live_engines_are_counted_once_however_many_workers_see_them(ipc):
    with fdcomm.Client(ipc, grace=0, connect_timeout=0.1) as client:
        app = App(fdcomm.Pipeline(client), Access(), None)
        app.worker_metrics = lambda: total([app.own_metrics()] * 3)
        assert b"\nfdcomm_engines_up 0\n" in scrape(app)
        with running(count, ipc):
            wait_until(lambda: b"\nfdcomm_engines_up 1\n" in scrape(app))
        wait_until(lambda: b"\nfdcomm_engines_up 0\n" in scrape(app))
    assert b"\nfdcomm_engines_up 0\n" in scrape(app)  # and from a closed client


def test_health_fails_while_the_engine_fails_every_request_and_one_success_clears_it(start):
    web = start()
    for _ in range(20):
        assert web.health() == 200
        assert web.complete(prompt="p", script=[{"raise": "the GPU fell off the bus"}])[0] == 500
    wait_until(lambda: web.health() == 503)
    assert "failed" in web.call("GET", "/health")[1]["error"]["message"]
    assert web.complete(prompt="p", max_tokens=1)[0] == 200
    web.wait_healthy()
