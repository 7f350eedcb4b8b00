"""Who can reach a link, and what they can read on it."""

import ast
import os
import random
import re
import stat
import sys
from pathlib import Path

import pytest
import zmq

import fdcomm

from ..support import PATIENCE, ROOT, Process, free_port, in_background, total, wait_until
from . import proc
from .rig import assert_hung_up_on, assert_serves, one_mode

SECRET = "open sesame"


@pytest.mark.parametrize("mode", ["per-worker"])
def test_serve_listens_on_loopback_and_keeps_its_sockets_in_a_private_directory(rig):
    web = rig.serve()
    (private,) = (rig.directory / "tmp").iterdir()
    assert stat.S_IMODE(private.stat().st_mode) == 0o700
    assert any(path.is_socket() for path in private.iterdir())
    pids = [web.process.pid, *proc.children(web.process.pid)]
    assert [address for pid in pids for address in proc.listeners(pid)] == [("127.0.0.1", web.port)]


@one_mode("per-worker")
def test_secret_encrypts_every_link_and_keeps_strangers_out(rig):
    proxy, replies = rig.engine_behind_proxy(env={"FDCOMM_SECRET": SECRET})
    proxy.seen = bytearray()
    with rig.client(secret=SECRET, **replies) as client:
        assert_serves(client, "confidential")
    assert b"CURVE" in proxy.seen
    for clear in (b"NULL", b"confidential", SECRET.encode()):
        assert clear not in proxy.seen

    for port in list(proxy.targets.values())[:2]:  # the engine's own
        assert_hung_up_on(port, b"\x01\x00\x03\x00{}")  # ZMTP 1.0, which has no handshake to fail

    rig.shrink(connect_timeout=1)
    strangers = [rig.client(secret="wrong"), rig.client(secret="")]
    attempts = [rig.background(client.generate, "stranger") for client in strangers]
    for attempt in attempts:
        with pytest.raises(fdcomm.Unavailable, match="secret"):
            attempt.result()
    assert rig.journal("added") == ["confidential"]


@one_mode("per-worker")
def test_without_a_secret_links_are_in_the_clear_and_a_client_with_one_will_not_use_them(rig):
    proxy, replies = rig.engine_behind_proxy()
    proxy.seen = bytearray()
    rig.shrink(connect_timeout=1)
    with pytest.raises(fdcomm.Unavailable, match="secret"):
        rig.client(secret=SECRET).generate("confidential")
    assert_serves(rig.client(connect_timeout=30, **replies), "public")
    assert b"public4" in proxy.seen
    assert b"confidential" not in proxy.seen


@pytest.mark.parametrize("host", ["0.0.0.0", "*", "[::]"])
def test_server_refuses_to_bind_beyond_loopback_without_a_secret(host):
    with pytest.raises(fdcomm.ConfigError, match="FDCOMM_SECRET"):
        fdcomm.Server(f"tcp://{host}:{free_port()}").close()


def test_client_refuses_to_bind_beyond_loopback_without_a_secret(tcp):
    with pytest.raises(fdcomm.ConfigError, match="FDCOMM_SECRET"):
        fdcomm.Client(tcp, reply_bind="tcp://0.0.0.0:*").close()


@pytest.mark.parametrize("taken", ["engine.requests", "engine.results", "."])
def test_another_accounts_socket_or_folder_is_refused_where_all_may_write(
    ipc_directory, ipc, give_away, taken
):
    os.chmod(ipc_directory, 0o1777)
    with fdcomm.Server(ipc) as stranger, fdcomm.Client(ipc) as client:
        give_away(Path(ipc_directory, taken))
        with pytest.raises(fdcomm.ConfigError, match="another account.*private directory"):
            client.generate("confidential")
        assert stranger.metrics()["fdcomm_requests_submitted_total"] == 0


def test_another_account_cannot_take_the_address_of_an_engine_that_has_stopped(
    ipc_directory, ipc, give_away
):
    os.chmod(ipc_directory, 0o1777)
    with fdcomm.Server(ipc + "2", "per-query") as stranger, fdcomm.Client(ipc, grace=60) as client:
        with fdcomm.Server(ipc, "per-query"):
            stream = client.generate("open", on_outputs=list)
        wait_until(lambda: not client.vitals()["linked"])
        for channel in ("requests", "results"):
            file = Path(ipc_directory, f"engine2.{channel}")
            give_away(file)
            file.rename(file.with_name(f"engine.{channel}"))
        assert isinstance(in_background(stream.wait).exception(PATIENCE), fdcomm.Unavailable)
        with pytest.raises(fdcomm.ConfigError, match="another account"):
            client.generate("confidential", timeout=PATIENCE)
        assert stranger.metrics()["fdcomm_requests_submitted_total"] == 0


def test_a_link_of_ours_does_not_hide_another_accounts_socket(ipc_directory, ipc, give_away):
    os.chmod(ipc_directory, 0o1777)
    theirs = Path(ipc_directory, "theirs")
    theirs.mkdir(0o755)
    Path(ipc_directory, "link").symlink_to(theirs)
    give_away(theirs)
    with fdcomm.Client(f"ipc://{ipc_directory}/link/engine") as client:
        pytest.raises(fdcomm.ConfigError, client.check)


def test_outputs_do_not_go_to_whoever_binds_a_dead_clients_file(ipc_directory, ipc):
    code = "import fdcomm, sys; fdcomm.Client(sys.argv[1]).generate('p').wait()"
    with fdcomm.Server(ipc) as server, zmq.Context() as context:
        with Process(ipc, program=[sys.executable, "-c", code]) as client:
            request = server.receive(PATIENCE)
            client.kill()
        [file] = Path(ipc_directory).glob("engine.r" + "[0-9a-f]" * 8)
        with context.socket(zmq.PULL) as stranger:
            stranger.bind(f"ipc://{file}")

            def has_tried_often():
                server.send([fdcomm.Output(request.id, "private")])
                assert not stranger.poll(0)
                return total(server.metrics(), "fdcomm_sends_failed_total") > 20  # over 0.5 s

            wait_until(has_tried_often)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_accounts_socket_is_used_where_only_a_group_may_write(
    ipc_directory, ipc, give_away
):
    os.chmod(ipc_directory, 0o770)
    with fdcomm.Server(ipc), fdcomm.Client(ipc) as client:
        give_away(*Path(ipc_directory).iterdir())
        assert client.control("get_payload")["clients"] == 1


def test_request_ids_have_128_bits_that_do_not_follow_the_random_module():
    state = random.getstate()
    ids = []
    for _ in range(64):
        random.setstate(state)
        ids.append(fdcomm.Request().id)
    assert all(re.fullmatch("[0-9a-f]{32}", each) for each in ids)
    for bit in range(128):
        assert {int(each, 16) >> bit & 1 for each in ids} == {0, 1}


def test_native_protocol_has_no_way_to_unpickle():
    for path in (ROOT / "fdcomm").rglob("*.py"):
        if "compat" in path.relative_to(ROOT).parts:
            continue
        names = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            names.update(getattr(node, part, None) for part in ("name", "module", "attr", "id"))
        if path.name == "loading.py":  # it runs the engine's file, which the operator named
            names.discard("exec")
        assert not names & {"pickle", "marshal", "shelve", "recv_pyobj", "eval", "exec"}, path
