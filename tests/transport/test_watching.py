"""What an operator can see of an engine and its requests."""

import logging

import pytest

import fdcomm
from fdcomm import Output
from fdcomm.limits import FAILING_AFTER
from fdcomm.messages import new_id, short_id

from ..support import PATIENCE, wait_until


@pytest.fixture
def server(ipc):
    with fdcomm.Server(ipc) as server:
        yield server


@pytest.fixture
def client(server):
    with fdcomm.Client(server.address, connect_timeout=PATIENCE, stall_timeout=PATIENCE) as client:
        yield client


def test_status_follows_a_kept_request_and_replays_nothing(server, client):
    good = client.submit("p", meta={"k": 1})
    bad = client.submit("p")
    assert client.status(good) == {"state": "queued", "outputs": 0}
    server.send([Output(server.receive(0).id, "a")])
    assert client.describe(good) == {"state": "running", "outputs": 1, "meta": {"k": 1}}
    server.send([Output(good, finish_reason="stop"), Output(bad, error=fdcomm.EngineError("no"))])
    assert client.status(good) == {"state": "finished", "outputs": 2}
    assert client.status(bad)["state"] == "failed"
    pytest.raises(fdcomm.UnknownRequest, client.status, "nobody's")
    assert server.metrics()["fdcomm_replays_total"] == 0


def test_the_list_of_requests_is_oldest_first_and_gives_no_id_away(server, client):
    ids = [client.submit("p", id=f"cmpl-{new_id()}-{n}") for n in range(2)]
    server.send([Output(server.receive(0).id, "a")])
    listed = client.control("list_requests")
    assert [(each["id"], each["state"], each["outputs"]) for each in listed] == [
        (ids[0][:13] + "-0", "running", 1),
        (ids[1][:13] + "-1", "queued", 0),
    ]
    assert listed[0]["age"] >= listed[1]["age"] >= 0
    pytest.raises(fdcomm.ConfigError, server.register, "list_requests", list)


@pytest.mark.parametrize(
    "whole, short",
    [
        ("resp_" + "0123456789abcdef" * 2 + "-0", "resp_01234567-0"),
        ("123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("Drmhze6EPcv0fN_81Bj-nAxY", "Drmhze6EPcv0"),
        ("job-17", "job-17"),
    ],
)
def test_a_short_id(whole, short):
    assert short_id(whole) == short


def test_every_field_of_a_request_is_a_keyword(server, client):
    with client.generate(headers={"traceparent": "t"}, said=[1], seed=-1, top_k=3):
        request = server.receive(PATIENCE)
    assert (request.headers, request.said) == ({"traceparent": "t"}, [1])
    assert request.options == {"top_k": 3}
    assert request.seed is None, "-1 asks for a random one"


def test_an_engine_is_failing_after_a_row_of_its_own_errors_until_one_success(server, client):
    def end_one(**ending):
        stream = client.generate("p", on_outputs=list)
        server.send([Output(server.receive(PATIENCE).id, **ending)])
        wait_until(lambda: stream.ended)
        return client.vitals()["failing"]

    seen = [end_one(error=fdcomm.EngineError("no")) for _ in range(FAILING_AFTER)]
    assert seen == [False] * (FAILING_AFTER - 1) + [True]
    assert end_one(error=fdcomm.InvalidRequest("the caller's fault"))
    assert not end_one(finish_reason="stop")


def test_a_stall_that_the_loop_reports_is_a_stall(server, client):
    server.report(stalled_for=2 * PATIENCE)
    with pytest.raises(fdcomm.Unavailable, match="stuck"):
        client.check()
    server.report(stalled_for=0)
    wait_until(lambda: client.vitals()["up"])


def test_the_log_tells_of_an_engine_going_and_coming_and_of_clients_turned_away(ipc, caplog):
    caplog.set_level(logging.INFO, "fdcomm")
    with fdcomm.Client(ipc, grace=0.05, sync_interval=0.02, connect_timeout=PATIENCE) as client:
        with fdcomm.Server(ipc, "per-step"), fdcomm.Client(ipc) as rival:
            client.check()
            pytest.raises(fdcomm.Busy, rival.check)
        wait_until(lambda: "is gone" in caplog.text)
        with fdcomm.Server(ipc, "per-step"):
            wait_until(lambda: caplog.text.count("is up") >= 2)
    assert "turned a client away" in caplog.text


@pytest.mark.parametrize("read", [False, True])
def test_an_engine_that_stops_says_how_many_unread_results_it_loses(server, client, caplog, read):
    request_id = client.submit("p")
    server.send([Output(server.receive(0).id, "t", finish_reason="stop")])
    if read:
        client.attach(request_id).wait()
    server.close()
    assert ("loses 1 unread results" in caplog.text) != read


def test_a_reported_name_reaches_a_client_that_asks_nothing(ipc):
    limits = {"sync_interval": 10 * PATIENCE, "lease": 1000 * PATIENCE}
    with fdcomm.Server(ipc, **limits) as server, fdcomm.Client(ipc, **limits) as client:
        client.check(PATIENCE)
        server.report(model="tiny")
        wait_until(lambda: client.vitals()["model"] == "tiny")
