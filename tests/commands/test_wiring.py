"""Flags and variables, typed carelessly, reach the parts that they are for."""

import os
import re
import sys

import pytest

import fdcomm

from ..engines import count
from ..support import Process, events, in_background, running, streamed_text, wait_until
from .support import answer, serve, write_engine

KEY = {"Authorization": "Bearer sesame"}
MEETING = """
    import os, threading, time

    everyone = threading.Barrier(3)

    def model(request):
        if request.messages:
            return request.options["chat_template"]
        if request.prompt == "meet":
            everyone.wait(20)
        while request.prompt.startswith("/") and not os.path.exists(request.prompt):
            time.sleep(0.01)
        return "done"

    model.capabilities = ["chat_template"]
"""


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """An engine and an endpoint. Each has the secret as another tool would have read its file."""
    home = tmp_path_factory.mktemp("h")
    write_engine(home, MEETING)
    (home / "chat.jinja").write_text("{{ messages }}", "utf-8-sig")
    address = f"ipc://@fdcomm-test-{os.getpid()}" if sys.platform == "linux" else "ipc://~/e"
    engine_flags = ["--bind", address, "--engine", "~/model.py:model", "--threads", 3]
    engine_flags += ["--cache-bytes", "512M", "--mode", "PER_WORKER"]
    http_flags = ["--connect", f"{address}\r", "--port", 0]
    http_flags += ["--ips", "127.0.0.1:8000, 10.0.0.2:8000", "--chat-template", "~/chat.jinja"]
    http_flags += ["--allow-origin", "HTTP://Page.test/", "--keepalive", "50ms"]
    env = {"HOME": str(home), "FDCOMM_SECRET": "hush\n", "PYTHONPATH": os.pathsep.join(sys.path)}
    http_env = {**env, "FDCOMM_SECRET": "hush\r\n", "FDCOMM_API_KEY": "sesame\n"}
    engine = Process("engine", *engine_flags, env=env, cwd=home)
    with engine, Process("http", *http_flags, env=http_env, cwd=home) as http:
        engine.ready()
        web = http.http().wait_healthy()
        web.home = home
        web.address = address
        yield web


def test_the_key_comes_from_its_variable(deployment):
    assert deployment.complete(prompt="hello")[0] == 401
    assert deployment.call("POST", "/v1/completions", {"prompt": "hello"}, KEY)[0] == 200


def test_a_size_has_its_unit_and_a_secret_loses_its_newline(deployment):
    with fdcomm.Client(deployment.address, secret="hush") as client:
        assert client.control("get_payload")["cache_bytes"] == 512 * 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has abstract sockets")
def test_an_abstract_address_makes_no_file(deployment):
    assert sorted(os.listdir(deployment.home)) == ["chat.jinja", "model.py"]


def test_threads_run_calls_side_by_side(deployment):
    call = ("POST", "/v1/completions", {"prompt": "meet"}, KEY)
    futures = [in_background(deployment.call, *call) for _ in range(3)]
    assert [future.result()[0] for future in futures] == [200, 200, 200]


def test_the_chat_templates_file_reaches_the_engine(deployment):
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    _, body = deployment.call("POST", "/v1/chat/completions", chat, KEY)
    assert body["choices"][0]["message"]["content"] == "{{ messages }}"


def test_a_silent_stream_is_kept_alive_for_an_allowed_origin(deployment, tmp_path):
    body = {"prompt": str(tmp_path / "gate"), "stream": True}
    headers = {**KEY, "Origin": "http://page.test"}
    with deployment.open("POST", "/v1/completions", body, headers) as response:
        assert response.getheader("Access-Control-Allow-Origin") == "http://page.test"
        assert response.readline().startswith(b":")
        (tmp_path / "gate").touch()
        assert streamed_text([data for _, data in events(response)]) == "done"


def test_allow_anyone_serves_a_foreign_host_and_a_batch_waits_to_be_full(tmp_path):
    source = """
        import fdcomm

        @fdcomm.batched
        def model(requests):
            return [f"one of {len(requests)}" for _ in requests]
    """
    flags = ["--batch-wait-ms", "20s", "--max-batch", 2, "--allow-anyone"]
    with serve(write_engine(tmp_path, source), *flags) as process:
        web = process.http()
        assert web.call("GET", "/v1/models", None, {"Host": "site.test"})[0] == 200
        first = in_background(answer, web)
        wait_until(lambda: web.metrics()["fdcomm_requests_running"], "the engine to have the first")
        assert [answer(web), first.result()] == ["one of 2", "one of 2"]


AS_ANOTHER_USER = """
import os, sys
from fdcomm.cli import main

main(["status", "--connect", sys.argv[1]])  # as its owner, which also imports all that is needed
if os.getuid() == 0:
    os.setuid(65534)
else:
    os.chmod(sys.argv[1][len("ipc://"):] + ".requests", 0)
sys.exit(main(["status", "--connect", sys.argv[1], "--connect-timeout", "0.1"]))
"""


def test_another_users_socket_gives_permission_denied(ipc):
    with running(count, ipc), Process(
        ipc, program=[sys.executable, "-c", AS_ANOTHER_USER]
    ) as other:
        assert other.wait() == 1
        assert re.fullmatch(r".*0 running.*\nfdcomm: .*permission denied.*\n", other.output, re.I)
