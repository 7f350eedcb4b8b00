"""The endpoint as a WSGI application."""

import importlib.util
import io
import json
import re
import sys
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

import pytest

import fdcomm

from ..engines import counted
from ..support import PATIENCE, ROOT, Process, events, in_background, streamed_text, wait_until
from .rig import CHAT, HI, NEVER, gauge, under_wsgi

pytestmark = pytest.mark.filterwarnings("error::wsgiref.validate.WSGIWarning")

SHORT = {"prompt": "p", "max_tokens": 3}


def call(app, method, path, body=None, **extra):
    """Returns the status, and the body's iterable, which the caller must close."""
    data = b"" if body is None else json.dumps(body).encode()
    environ = {
        "REQUEST_METHOD": method,
        "SCRIPT_NAME": "/llm",
        "PATH_INFO": path,
        "QUERY_STRING": "",
        "CONTENT_LENGTH": str(len(data)),
        "wsgi.input": io.BytesIO(data),
        **extra,
    }
    setup_testing_defaults(environ)
    statuses = []
    iterable = validator(app)(environ, lambda status, headers: statuses.append(int(status[:3])))
    return statuses[0], iterable


def fetch(*arguments, **extra):
    status, iterable = call(*arguments, **extra)
    try:
        return status, b"".join(iterable)
    finally:
        iterable.close()


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "part"),
    [
        ("POST", "/v1/completions", SHORT, 200, b'"p0 p1 p2 "'),
        ("POST", "/v1/completions", {**SHORT, "stream": True}, 200, b"data: [DONE]\n\n"),
        ("POST", CHAT, {"messages": HI, "script": ["yes"]}, 200, b'"content":"yes"'),
        ("POST", "/v1/completions", {"prompt": "refuse", "stream": True}, 400, b"not that one"),
        ("POST", "/v1/completions", None, 400, b"invalid_json"),
        ("GET", "/v1/models", None, 200, b'"default"'),
        ("GET", "/health", None, 200, b"ok"),
        ("GET", "/metrics", None, 200, b"fdcomm_requests_running"),
        ("GET", "", None, 404, b"not_found"),
        ("PUT", "/health", None, 405, b"method_not_allowed"),
    ],
)
def test_every_kind_of_reply_passes_the_validator(web, method, path, body, status, part):
    answer = fetch(fdcomm.WsgiApp(web.pipeline), method, path, body)
    assert answer[0] == status
    assert part in answer[1]


def test_head_has_no_body(web):
    assert fetch(fdcomm.WsgiApp(web.pipeline), "HEAD", "/v1/models") == (200, b"")


@pytest.mark.parametrize("pieces_read", [0, 1])
def test_closing_the_iterator_aborts_the_stream(start, scripted, pieces_read):
    web = start()
    body = {"prompt": "p", "stream": True, "script": ["a", NEVER]}
    _, iterable = call(fdcomm.WsgiApp(web.pipeline), "POST", "/v1/completions", body)
    assert all(b'"a"' in next(iterable) for _ in range(pieces_read))
    assert len(scripted.running) == 1
    iterable.close()
    scripted.wait_running(0)
    assert gauge(web, "admitted_calls") == 0


def test_the_api_key_applies(web):
    app = fdcomm.WsgiApp(web.pipeline, api_key="key")
    assert fetch(app, "GET", "/v1/models")[0] == 401
    assert fetch(app, "GET", "/v1/models", HTTP_AUTHORIZATION="Bearer key")[0] == 200


class BrokenInput(io.BytesIO):
    def read(self, size):
        raise ConnectionResetError


@pytest.mark.parametrize(
    ("prompt", "extra", "status"),
    [
        ("x" * 200, {}, 413),
        ("x", {"CONTENT_LENGTH": ""}, 411),
        ("x", {"CONTENT_LENGTH": "", "wsgi.input_terminated": True}, 200),
        ("x" * 200, {"CONTENT_LENGTH": "", "wsgi.input_terminated": True}, 413),
        ("x", {"CONTENT_LENGTH": "5"}, 400),
        ("x", {"wsgi.input": BrokenInput()}, 400),
    ],
)
def test_the_body_is_read_within_its_bounds(start, prompt, extra, status):
    app = fdcomm.WsgiApp(start(body_bytes=100).pipeline)
    assert fetch(app, "POST", "/v1/completions", {"prompt": prompt}, **extra)[0] == status


def test_a_real_server_streams_resumes_and_aborts_on_a_disconnect(web, scripted):
    with under_wsgi(web.pipeline) as site:
        chunks = site.stream(prompt="p", max_tokens=600, resumable=True)
        assert streamed_text(chunks) == counted("p", 600)
        path = "/v1/streams/" + chunks[0]["id"]
        with site.open("GET", path, headers={"Last-Event-ID": "600"}) as response:
            assert streamed_text([data for _, data in events(response)]) == "p599 "
        endless = {"prompt": "p", "max_tokens": 10**9, "stream": True}
        with site.open("POST", "/v1/completions", endless) as response:
            next(events(response))
        scripted.wait_running(0)


def test_a_body_that_the_site_has_already_read_is_named_as_the_cause(web):
    emptied = {"wsgi.input": io.BytesIO()}
    status, body = fetch(fdcomm.WsgiApp(web.pipeline), "POST", "/v1/completions", SHORT, **emptied)
    assert status == 400
    assert b"ended after 0 of 32 bytes" in body


GEVENT_SITE = """
import sys
from gevent import monkey

address, order = sys.argv[1:]
if order == "patch first":
    monkey.patch_all()
import fdcomm

pipeline = fdcomm.Pipeline(fdcomm.Client(address), max_concurrency=2, bodies_bytes=100_000)
app = fdcomm.WsgiApp(pipeline)
if order == "import first":
    monkey.patch_all()
from gevent.pywsgi import WSGIServer

server = WSGIServer(("127.0.0.1", 0), app, log=None)
server.start()
print(f"serving on http://127.0.0.1:{server.server_port} ", flush=True)
server.serve_forever()
"""


@pytest.mark.parametrize("order", ["patch first", "import first"])
def test_under_gevent_no_kind_of_wait_holds_up_the_other_greenlets(scripted, order):
    if importlib.util.find_spec("gevent") is None:
        pytest.skip("gevent is not installed")
    gated = {"prompt": "p", "script": ["a", {"wait": "go"}, "b"]}
    large = {**gated, "user": "x" * 150_000}
    program = (sys.executable, "-c")
    with Process(GEVENT_SITE, scripted.address, order, program=program) as process:
        site = process.http().wait_healthy()
        streamed = in_background(site.stream, **gated)
        whole = [in_background(site.complete, **gated)]
        scripted.wait_running(2)
        # One waits for a slot, and the other for room for its body.
        whole += [in_background(site.complete, **large) for _ in range(2)]
        wait_until(lambda: site.metrics()["fdcomm_waiting_calls"] == 1)
        wait_until(lambda: site.metrics()["fdcomm_bodies_bytes"] > 200_000)
        scripted.gates.add("go")
        assert streamed_text(streamed.result(PATIENCE)) == "ab"
        for call in whole:
            assert call.result(PATIENCE)[1]["choices"][0]["text"] == "ab"


def test_the_manuals_subclass_runs_mounted_in_flask(scripted):
    site = pytest.importorskip("flask").Flask("site")
    names = {"site": site}
    manual = (ROOT / "docs" / "http.md").read_text()
    for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(code.replace("tcp://127.0.0.1:5555", scripted.address), names)
    mount = pytest.importorskip("werkzeug.middleware.dispatcher").DispatcherMiddleware
    site.wsgi_app = mount(site.wsgi_app, {"/llm": fdcomm.WsgiApp(names["pipeline"])})
    with names["pipeline"].client:
        post = site.test_client().post
        reply = post("/llm/v1/completions", json={"prompt": "p", "max_tokens": 999})
        assert reply.json["choices"][0]["text"] == counted("p", 64)
        banned = post("/llm/v1/completions", json={"prompt": "p", "user": "banned"})
        assert banned.status_code == 403
