"""What surrounds a call, under our server and WSGI alike: its path, its id and its log line."""

import logging
import re

import pytest

import fdcomm
from fdcomm.messages import short_id

from ..support import events, raw_post, streamed_text, wait_until
from .rig import NEVER, Raw, refusal

CALL_LOG = "fdcomm.web.call_log"
COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "secret words", "max_tokens": 3}
PAGE = "https://app.example.com"


def fetch(web, method, path, body=None, headers=None):
    """The response, with its bytes as `data`."""
    with web.open(method, path, body, headers) as response:
        response.data = response.read()
    return response


# Paths


def test_a_path_is_percent_decoded_once_and_before_the_key_is_checked(start_either):
    web = start_either(api_key="key")
    key = {"Authorization": "Bearer key"}
    assert web.call("GET", "/v1/%6Dodels", headers=key)[0] == 200
    assert web.call("GET", "/v1/%256Dodels", headers=key)[0] == 404
    assert web.call("GET", "/%761%2Fmodels")[0] == 401


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("org/modèle 7b", ["org/mod%C3%A8le%207b", "org%2Fmod%C3%A8le%207b/", "default"]),
        ("/data/tiny/", ["/data/tiny/", "%2Fdata%2Ftiny%2F"]),
    ],
)
def test_one_model_is_described_as_in_the_list(start_either, name, spellings):
    web = start_either(model=name)
    [listed] = web.call("GET", "/v1/models")[1]["data"]
    assert listed["id"] == name
    for spelling in spellings:
        assert web.call("GET", f"/v1/models/{spelling}") == (200, listed)
    assert refusal(web.call("GET", "/v1/models/org")) == (404, "model", "model_not_found")


def test_an_endpoint_that_takes_any_name_describes_the_model_that_answers(web):
    assert web.call("GET", "/v1/models/a/b")[1]["id"] == "default"


# Following a call


@pytest.fixture
def lines(caplog):
    """Waits for so many lines of the call log, and returns them with their durations taken out."""
    caplog.set_level(logging.INFO, "fdcomm")

    def logged():
        records = [record for record in caplog.records if record.name == CALL_LOG]
        return [re.sub(r" seconds=\d+\.\d{3}", "", record.getMessage()) for record in records]

    def wait_for(count):
        wait_until(lambda: len(logged()) >= count)
        return logged()

    return wait_for


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_is_one_line_that_leads_from_either_id_to_its_outcome(start_either, lines, stream):
    web = start_either()
    assert web.health() == 200  # a probe is not a call
    body = {**SHORT, "stream": stream}
    response = fetch(web, "POST", COMPLETIONS, body, {"X-Request-Id": "order-17"})
    call_id = response.headers["X-Request-Id"]
    assert f'"id":"{call_id}"'.encode() in response.data
    tokens = "prompt_tokens=2 completion_tokens=3"
    assert lines(1) == [
        f'POST completions 200 id={short_id(call_id)} caller_id="order-17" {tokens}'
    ]


def test_each_way_of_failing_has_its_line(start, lines, scripted, quick_looks):
    web = start()
    refused = fetch(web, "POST", COMPLETIONS, b"{")
    reply_id = short_id(refused.headers["X-Request-Id"])
    no_tokens = "prompt_tokens=0 completion_tokens=0"
    assert lines(1) == [f"POST completions 400 id={reply_id} {no_tokens} error=invalid_json"]

    web.stream(prompt="p", script=["a", {"raise": "boom"}])
    assert re.fullmatch(r"POST completions 200 .* completion_tokens=1 error=\w+", lines(2)[1])

    with Raw(web, raw_post({"prompt": "p", "script": [NEVER]})):
        scripted.wait_running(1)
    assert re.fullmatch(r"POST completions 499 .* error=disconnected", lines(3)[2])


def test_the_log_has_no_prompt_no_whole_id_and_no_forged_line(start, lines, caplog):
    class Faulty(fdcomm.Pipeline):
        def validate(self, call, body):
            if "user" in body:
                raise KeyError("a fault")
            return super().validate(call, body)

    web = start(Faulty)
    call_id = web.stream(**SHORT, resumable=True)[0]["id"]
    fetch(web, "GET", f"/v1/streams/{call_id}")
    fetch(web, "DELETE", f"/v1/streams/{call_id}")
    fetch(web, "GET", f"/v1/{call_id}%0Aforged", None, {"X-Request-Id": b'a" \x85' + b"b" * 9000})
    failed = fetch(web, "POST", COMPLETIONS, {**SHORT, "user": "u"})
    logged = lines(5)
    assert logged[1].startswith(f"GET streams 200 id={short_id(call_id)} ")
    assert logged[2].startswith(f"DELETE streams 200 id={short_id(call_id)} ")
    assert r'caller_id="a\" \u0085bbb' in logged[3]
    assert all(len(line) < 300 and line.isprintable() for line in logged)
    assert f"{short_id(failed.headers['X-Request-Id'])} failed" in caplog.text
    assert "KeyError: 'a fault'" in caplog.text
    for secret in (call_id, "secret words", "forged"):
        assert secret not in caplog.text


def test_no_line_is_built_while_the_log_is_off(web, monkeypatch, caplog):
    caplog.set_level(logging.WARNING, "fdcomm")
    built = []
    monkeypatch.setattr(logging.getLogger(CALL_LOG), "info", lambda *line: built.append(line))
    assert web.complete(**SHORT)[0] == 200
    assert built == []


def test_the_engine_gets_the_tracing_headers_and_never_the_key(start_either, scripted):
    tracing = {"X-Request-Id": "order-17", "Traceparent": "00-ab-cd-01"}
    headers = {**tracing, "Authorization": "Bearer key", "Cookie": "c=d", "tracestate": "x" * 513}
    body = {**SHORT, "n": 2}
    assert start_either(api_key="key").call("POST", COMPLETIONS, body, headers)[0] == 200
    expected = {name.lower(): value for name, value in tracing.items()}
    assert [request.headers for request in scripted.seen] == [expected, expected]


# Streams for browsers and proxies


def test_an_event_source_that_asked_for_it_is_stopped_by_a_204(start_either, caplog):
    caplog.set_level(logging.INFO, CALL_LOG)
    web = start_either(allow_origin=PAGE)
    path = "/v1/streams/" + web.stream(**SHORT, resumable=True)[0]["id"]
    with web.open("GET", path + "?once=true") as response:
        last_id, last_data = list(events(response))[-1]
    assert last_data == "[DONE]"
    headers = {"Last-Event-ID": last_id, "Origin": PAGE}
    again = fetch(web, "GET", path + "?once=true", headers=headers)
    assert (again.status, again.data) == (204, b"")
    assert again.headers["Access-Control-Allow-Origin"] == PAGE
    [line] = [line for line in caplog.messages if line.startswith("GET streams 204")]
    assert "error=" not in line


def test_a_silent_stream_gets_its_status_line_and_comments(start_either, scripted):
    body = {"prompt": "p", "stream": True, "script": [{"wait": "go"}, "a"]}
    with start_either(keepalive=0.02).open("POST", COMPLETIONS, body) as response:
        assert response.status == 200
        assert response.readline().startswith(b":")
        scripted.gates.add("go")
        assert streamed_text([data for _, data in events(response)]) == "a"


def test_keepalive_must_be_a_time(web):
    for seconds in (0, -1, float("nan"), float("inf"), "15", True):
        with pytest.raises(fdcomm.ConfigError, match="keepalive"):
            fdcomm.WsgiApp(web.pipeline, keepalive=seconds)
