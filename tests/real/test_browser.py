"""A page in headless Chromium calls the endpoint, which is on another origin. All on loopback."""

import contextlib
import json
import os
import queue
import shutil
import signal
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import fdcomm

from ..engines import count, counted
from ..support import running, serving
from ..web.rig import under_wsgi

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-first-run",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

PAGE = """<!doctype html><script type="module">
const {keyed, open, foreign} = URLS;

function complete(url, key, fields) {
  const headers = {
    "Authorization": `Bearer ${key}`,
    "Content-Type": "application/json",
    "X-Request-Id": "from-the-page",
  };
  const body = JSON.stringify({prompt: "p", max_tokens: 5, stream: true, ...fields});
  return fetch(`${url}/v1/completions`, {method: "POST", headers, body});
}

// The stream has no end, so its tokens can only have been read as they came.
async function firstTokens(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  while (text.split("\\n\\n").length <= 5) text += (await reader.read()).value;
  await reader.cancel();
  return text.split("\\n\\n").slice(0, 5).map(event => JSON.parse(event.slice("data: ".length)));
}

// Nothing here calls close(): only the server can make it stop.
function listen(url) {
  const source = new EventSource(url);
  const messages = [];
  source.onmessage = event => messages.push(event.data);
  return new Promise(resolve => {
    source.onerror = () => source.readyState === EventSource.CLOSED && resolve(messages);
  });
}

const seen = {};
try {
  const endless = await complete(keyed, "key", {max_tokens: 1e9});
  seen.id = endless.headers.get("X-Request-Id");
  seen.chunks = await firstTokens(endless);
  seen.refusal = await (await complete(keyed, "wrong")).json();
  seen.foreign = await complete(foreign, "key").then(() => "read", error => error.name);
  // A browser sends this one without asking first.
  const blind = {method: "POST", mode: "no-cors", body: JSON.stringify({prompt: "blind"})};
  await fetch(`${foreign}/v1/completions`, blind);
  const kept = await complete(open, "none", {resumable: true});
  await kept.text();
  seen.messages = await listen(`${open}/v1/streams/${kept.headers.get("X-Request-Id")}?once=true`);
} catch (error) {
  seen.failure = String(error);
}
fetch("/", {method: "POST", body: JSON.stringify(seen)});
</script>"""


class Site(BaseHTTPRequestHandler):
    """Serves the page, and takes its report."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(self.server.page.encode())

    def do_POST(self):
        report = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(204)
        self.end_headers()
        self.server.reports.put(json.loads(report))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.reports = queue.Queue()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def browsing(url):
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("chromium is not installed")
    profile = tempfile.mkdtemp(prefix="fd-browser-")
    # Its sandbox can't start as root, or in most containers. The one page is our own.
    flags = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={profile}", *OFFLINE]
    environment = {**os.environ, "HOME": profile, "TMPDIR": profile}
    browser = subprocess.Popen([chromium, *flags, url], env=environment, start_new_session=True)
    try:
        yield
    finally:
        os.killpg(browser.pid, signal.SIGKILL)
        browser.wait()
        shutil.rmtree(profile, ignore_errors=True)


@pytest.mark.parametrize("serve", [serving, under_wsgi])
def test_a_page_streams_from_another_origin(ipc, serve):
    prompts = []

    def noting(request):
        prompts.append(request.prompt)
        yield from count(request)

    with contextlib.ExitStack() as stack:
        stack.enter_context(running(noting, ipc, step_ms=10))
        pipeline = fdcomm.Pipeline(stack.enter_context(fdcomm.Client(ipc)))
        home = stack.enter_context(site())
        origin = f"http://127.0.0.1:{home.server_port}"
        endpoints = {
            "keyed": serve(pipeline, api_key="key", allow_origin=[origin]),
            "open": serve(pipeline, allow_origin=[origin]),  # an EventSource can't send a key
            "foreign": serve(pipeline, allow_origin=["http://127.0.0.1:1"]),
        }
        urls = {name: stack.enter_context(each).url for name, each in endpoints.items()}
        home.page = PAGE.replace("URLS", json.dumps(urls))
        with browsing(origin):
            seen = home.reports.get(timeout=90)

    assert seen.get("failure") is None
    assert "".join(chunk["choices"][0]["text"] for chunk in seen["chunks"]) == counted("p", 5)
    assert seen["id"] == seen["chunks"][0]["id"]
    assert seen["refusal"]["error"]["code"] == "invalid_api_key"
    assert seen["foreign"] == "TypeError"
    assert "blind" not in prompts
    *chunks, last = seen["messages"]
    assert "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks) == counted("p", 5)
    assert last == "[DONE]"
