"""The docs' Flask site under Debian's uWSGI, whose Python must be of the same version as ours."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import sysconfig

import pytest

from ..engines import count, counted
from ..support import ROOT, Http, Process, free_port, freeze, running, streamed_text, wait_until

EXAMPLES = ROOT / "docs" / "examples"
PAGE = (ROOT / "docs" / "vendoring.md").read_text("utf-8")
RECIPE = shlex.split(re.search(r"^uwsgi (.*)$", PAGE, re.MULTILINE)[1])
BARE = "--master --processes 2 --http-socket 127.0.0.1:8000 --module"
HOOKS = "--py-call-uwsgi-fork-hooks"

# Its stream stays open, so the Client's thread is at work whenever the master forks.
WARM_SITE = """
from flask_site import app, client
stream = client.generate("warm", on_outputs=lambda outputs: None)
"""


@contextlib.contextmanager
def uwsgi(words, ipc, tmp_path):
    assert shutil.which("uwsgi_python3"), "install uwsgi-plugin-python3"
    (tmp_path / "warm_site.py").write_text(WARM_SITE)
    port = free_port()
    words = [word.replace(":8000", f":{port}") for word in words]
    paths = f"{ROOT}:{EXAMPLES}:{tmp_path}:{sysconfig.get_path('purelib')}"
    env = {"PYTHONPATH": paths, "ENGINE": ipc}
    host = Process(*words, "--need-app", program=["uwsgi_python3"], env=env, start_new_session=True)
    with running(count, ipc, step_ms=2), host:
        try:
            yield host, Http(port)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(host.pid, signal.SIGKILL)


def workers(host):
    """The process id of every worker so far."""
    return [int(pid) for pid in re.findall(r"spawned uWSGI worker .*pid: (\d+)", host.output)]


def stream_from_each(http, pids):
    """Stop the others meanwhile, or one worker could take every call."""
    for pid in pids:
        others = [other for other in pids if other != pid]
        for other in others:
            freeze(other)
        assert http.call("GET", "/suggest?text=a")[1]["worker"] == pid
        chunks = http.stream("/llm/v1/completions", prompt="a", max_tokens=5)
        assert streamed_text(chunks) == counted("a", 5)
        for other in others:
            os.kill(other, signal.SIGCONT)


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(RECIPE, id="the recipe"),
        pytest.param(f"{BARE} flask_site:app".split(), id="no threads"),
        pytest.param(f"{BARE} warm_site:app --lazy-apps".split(), id="lazy"),
        pytest.param(f"{BARE} warm_site:app --enable-threads {HOOKS}".split(), id="hooks"),
    ],
)
def test_workers_that_were_started_again_stream(words, ipc, tmp_path):
    with uwsgi(words, ipc, tmp_path) as (host, http):
        wait_until(lambda: len(workers(host)) == 2, "the first workers")
        stream_from_each(http, workers(host))
        for pid in workers(host):
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: len(workers(host)) == 4, "the next workers")
        stream_from_each(http, workers(host)[2:])
        assert "Traceback" not in host.output


@pytest.mark.parametrize("flags", ["", "--enable-threads", HOOKS])
def test_a_call_that_could_hang_the_workers_names_the_options(flags, ipc, tmp_path):
    with uwsgi(f"{BARE} warm_site:app {flags}".split(), ipc, tmp_path) as (host, _):
        host.wait_for(f"ConfigError: .*--lazy-apps.*--enable-threads.*{HOOKS}")
        assert host.wait() != 0
