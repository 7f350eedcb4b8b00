"""Who may call, under our server and WSGI alike: the key, web pages, and local callers."""

import re
import socket
import threading

import pytest

import fdcomm
from fdcomm.web.access import Access

from ..support import PATIENCE
from .rig import refusal

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "p", "max_tokens": 3}
PAGE = "https://app.example.com"
KEY = {"Authorization": "Bearer key"}
FORBIDDEN = (403, None, "forbidden")
NOT_LOCAL = [
    {"Host": "rebound.example:8000"},
    {"Host": "rebound.example", "Origin": "http://rebound.example"},
    {"Host": "localhost.example"},
    {"Host": "127.0.0.1.example"},
    {"Host": "0.0.0.0:8000"},
    {"Host": ""},
    {"X-Forwarded-For": "127.0.0.1"},
    {"X-Forwarded-Proto": "https"},
    {"X-Real-IP": "192.0.2.7"},
    {"Forwarded": "for=192.0.2.7"},
    {"Via": "1.1 proxy"},
]


def complete(web, headers):
    return web.call("POST", COMPLETIONS, SHORT, headers)


def fetch(web, method, path, body=None, headers=None):
    with web.open(method, path, body, headers) as response:
        response.read()
    return response


# With no key


def test_only_a_local_caller_is_served_but_the_probes_are_open(start_either, scripted):
    web = start_either()
    for headers in NOT_LOCAL:
        answer = complete(web, headers)
        assert refusal(answer) == FORBIDDEN, headers
        assert re.search("--api-key.*--allow-anyone", answer[1]["error"]["message"])
        assert fetch(web, "GET", "/health", headers=headers).status == 200
    assert fetch(web, "GET", "/metrics", headers=NOT_LOCAL[0]).status == 200
    assert scripted.seen == []
    for host in ("localhost", "LocalHost:8000", "127.0.0.2:80", "[::1]", "[::1]:8000"):
        assert complete(web, {"Host": host})[0] == 200, host


@pytest.mark.parametrize(
    ("peer", "status"),
    [
        ("127.0.0.1", "200"),
        ("::1", "200"),
        ("::ffff:127.0.0.1", "200"),
        ("", "200"),  # a unix socket
        ("192.0.2.7", "403"),
        ("::ffff:192.0.2.7", "403"),
        ("unknown", "403"),
    ],
)
def test_a_site_that_mounts_the_app_serves_only_local_peers_unless_told(web, peer, status):
    environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/v1/models", "HTTP_HOST": "localhost"}
    statuses = []
    for allow_anyone in (False, True):
        app = fdcomm.WsgiApp(web.pipeline, allow_anyone=allow_anyone)
        app({**environ, "REMOTE_ADDR": peer}, lambda line, _: statuses.append(line[:3]))
    assert statuses == [status, "200"]


def test_the_server_judges_by_the_address_that_it_accepted(start, monkeypatch):
    get_request = fdcomm.WebServer.get_request
    monkeypatch.setattr(
        fdcomm.WebServer, "get_request", lambda self: (get_request(self)[0], ("192.0.2.7", 1))
    )
    assert refusal(complete(start(), {})) == FORBIDDEN


def test_a_caller_on_a_unix_socket_is_local(web, ipc_directory):
    path = f"{ipc_directory}/http"
    listener = socket.create_server(path, family=socket.AF_UNIX)
    server = fdcomm.WebServer(web.pipeline, listener=listener)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect(path)
        caller.sendall(b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert caller.recv(12) == b"HTTP/1.1 200"
    assert server.drain(PATIENCE)


def test_allow_anyone_serves_any_caller(start_either):
    web = start_either(allow_anyone=True)
    for headers in NOT_LOCAL:
        assert complete(web, headers)[0] == 200, headers


@pytest.mark.parametrize("allow_anyone", [False, True])
def test_a_page_may_call_only_its_own_host_or_one_that_allows_it(
    start_either, scripted, allow_anyone
):
    web = start_either(allow_origin=PAGE, allow_anyone=allow_anyone)
    for origin in (PAGE + ".example", PAGE + ":8443", "http://127.0.0.1:1", "null", ""):
        answer = complete(web, {"Origin": origin, "Content-Type": "text/plain"})
        assert refusal(answer) == FORBIDDEN, origin
        assert "--allow-origin" in answer[1]["error"]["message"]
    assert scripted.seen == []
    for origin in (PAGE, web.url, web.url.replace("http", "https")):
        assert complete(web, {"Origin": origin})[0] == 200, origin


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "192.0.2.7", "example.com"])
def test_a_host_beyond_loopback_needs_a_key_or_allow_anyone(web, host):
    with pytest.raises(fdcomm.ConfigError, match=r"--api-key.*--allow-anyone"):
        fdcomm.WebServer(web.pipeline, host, 0)
    Access(api_key="key").check_host(host)
    Access(allow_anyone=True).check_host(host)


def test_so_does_a_listener_beyond_loopback(web):
    # A socket that is not bound has the address 0.0.0.0.
    with socket.socket() as listener, pytest.raises(fdcomm.ConfigError, match="--allow-anyone"):
        fdcomm.WebServer(web.pipeline, listener=listener)


def test_allow_anyone_is_not_turned_on_by_a_text(web):
    with pytest.raises(fdcomm.ConfigError, match="True or False"):
        fdcomm.WsgiApp(web.pipeline, allow_anyone="false")


# With a key


def test_the_key_alone_decides(start_either):
    web = start_either(api_key="key", allow_anyone=True)
    for offered in ("", "key", "Bearer", "Bearer ke", "Bearer keys", "Basic key", "Bearer é"):
        answer = complete(web, {"Authorization": offered})
        assert refusal(answer) == (401, None, "invalid_api_key"), offered
    assert web.call("GET", "/v1/nothing")[0] == 401
    assert web.health() == 200
    foreign = {"Host": "api.example", "Origin": PAGE, "X-Forwarded-For": "192.0.2.7"}
    assert complete(start_either(api_key="key"), {**KEY, **foreign})[0] == 200


@pytest.mark.parametrize("typed", ["key", "key\n", " key\r\n", "\ufeffkey\r\n"])
def test_a_key_is_the_same_however_its_file_was_saved(monkeypatch, typed):
    given = Access(typed)
    monkeypatch.setenv("FDCOMM_API_KEY", typed)
    for access in (given, Access()):
        access.check("", {"authorization": "Bearer key"})
        with pytest.raises(fdcomm.Error, match="API key"):
            access.check("", {})


@pytest.mark.parametrize("kind", ["WebServer", "WsgiApp"])
@pytest.mark.parametrize(
    ("typed", "cause"), [("", "is empty"), (" \n", "is empty"), ("abc\ndef", "holds a line break")]
)
def test_a_key_that_nobody_could_send_stops_the_start(web, monkeypatch, kind, typed, cause):
    make = getattr(fdcomm, kind)
    with pytest.raises(fdcomm.ConfigError, match=f"the API key {cause}") as caught:
        make(web.pipeline, api_key=typed)
    assert "abc" not in str(caught.value)
    monkeypatch.setenv("FDCOMM_API_KEY", typed)
    with pytest.raises(fdcomm.ConfigError, match=f"FDCOMM_API_KEY {cause}"):
        make(web.pipeline, allow_anyone=True)


# Which pages may read a reply


def preflight(web, origin):
    asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    return fetch(web, "OPTIONS", COMPLETIONS, headers=asking)


@pytest.mark.parametrize(("allowed", "named"), [(["http://a", PAGE], PAGE), ("*", "*")])
def test_an_allowed_page_may_ask_without_the_key_and_read_any_reply(start_either, allowed, named):
    web = start_either(api_key="key", allow_origin=allowed)
    asked = preflight(web, PAGE)
    assert asked.status == 204
    assert asked.headers["Access-Control-Allow-Origin"] == named
    assert "Authorization" in asked.headers["Access-Control-Allow-Headers"]
    assert "DELETE" in asked.headers["Access-Control-Allow-Methods"]
    calls = [("key", SHORT), ("key", {**SHORT, "stream": True}), ("key", b"{"), ("wrong", SHORT)]
    statuses = []
    for key, body in calls:
        headers = {"Origin": PAGE, "Authorization": f"Bearer {key}"}
        response = fetch(web, "POST", COMPLETIONS, body, headers)
        statuses.append(response.status)
        assert response.headers["Access-Control-Allow-Origin"] == named
        assert "X-Request-Id" in response.headers["Access-Control-Expose-Headers"]
    assert statuses == [200, 200, 400, 401]


@pytest.mark.parametrize("allowed", [(), [PAGE]])
def test_another_page_may_read_nothing_even_with_the_key(start_either, allowed):
    web = start_either(api_key="key", allow_origin=allowed)
    other = "http://app.example.com"
    answered = fetch(web, "GET", "/v1/models", headers={**KEY, "Origin": other})
    for response in (preflight(web, other), answered):
        assert not [name for name in response.headers if "Access-Control" in name]
        assert response.headers["Vary"] == ("Origin" if allowed else None)


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        (" HTTPS://App.Example.com/\n", PAGE),
        ("https://app.example.com:443", PAGE),
        ("http://localhost:80/", "http://localhost"),
        ("http://localhost:8080", "http://localhost:8080"),
        ("http://[::1]:443", "http://[::1]:443"),
        ("null", "null"),
    ],
)
def test_an_origin_may_be_typed_as_it_is_copied(typed, sent):
    assert Access(allow_origin=typed).is_preflight(
        {"origin": sent, "access-control-request-method": "POST"}
    )


@pytest.mark.parametrize(
    "typed", ["", "localhost:3000", PAGE + "/chat", "https://*.example.com", f"{PAGE},http://b"]
)
def test_an_origin_that_no_browser_sends_is_an_error(typed):
    with pytest.raises(fdcomm.ConfigError, match=re.escape(repr(typed))):
        Access(allow_origin=typed)
