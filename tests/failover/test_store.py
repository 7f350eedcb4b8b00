"""Kept results across restarts, and what a bad disk or a bad file does."""

import contextlib
import os
import shutil
import sqlite3
import stat
import time
from pathlib import Path

import pytest

import fdcomm
from fdcomm.failover import Nodes
from fdcomm.failover import store as store_module
from fdcomm.failover.store import FILE_NAME, FORMAT, Store
from fdcomm.limits import Limits

from ..engines import count, counted
from ..support import (
    PATIENCE,
    Process,
    events,
    in_background,
    python,
    running,
    serving,
    streamed_text,
    text_of,
    wait_until,
)

RECORDED = Path(__file__).with_name("store_format_1.sqlite3")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "a store?#%"


@contextlib.contextmanager
def engine(address, folder, function=count, **limits):
    """Yields a Client of an engine that has a store."""
    with running(function, address, store=folder, **limits), fdcomm.Client(address) as client:
        yield client


def finished(client, prompt="a", tokens=3, **arguments):
    stream = client.generate(prompt, max_tokens=tokens, resumable=True, **arguments)
    assert text_of(stream) == counted(prompt, tokens)
    return stream.id


def sql(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / FILE_NAME)) as database, database:
        return database.execute(statement).fetchall()


def saved(folder):
    return {request_id.decode() for (request_id,) in sql(folder, "SELECT id FROM results")}


def test_a_result_survives_a_restart_with_its_meta_and_its_ending(ipc, folder):
    prompt = "é\n\ud800\u2028"
    with engine(ipc, folder) as client:
        request_id = finished(client, prompt, meta={"user": 7})
        before = list(client.attach(request_id))
        client.generate("ordinary", max_tokens=1).wait()
    assert saved(folder) == {request_id}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    with engine(ipc, folder) as client:
        stream = client.attach(request_id)
        assert (list(stream), stream.meta) == (before, {"user": 7})
        assert list(client.attach(request_id, 2)) == before[2:]
        assert client.status(request_id) == {"state": "finished", "outputs": 3}


def test_after_kill_9_a_stream_resumes_over_http_unless_it_was_unfinished(ipc, folder):
    command = ("engine", "--bind", ipc, "--engine", "tests.engines:count", "--store", folder)
    with Process(*command, "--step-ms", 5).ready() as process, fdcomm.Client(ipc) as client:
        with serving(fdcomm.Pipeline(client)) as http:
            call_id = http.stream(prompt="a", max_tokens=3, resumable=True)[0]["id"]
        unfinished = client.submit("b")
        next(client.attach(unfinished))
        wait_until(lambda: saved(folder))
        process.popen.kill()
        process.wait()
    with engine(ipc, folder) as client, serving(fdcomm.Pipeline(client)) as http:
        with http.open("GET", f"/v1/streams/{call_id}", None, {"Last-Event-ID": "2"}) as response:
            assert streamed_text(data for _, data in events(response)) == "a1 a2 "
        with pytest.raises(fdcomm.UnknownRequest):
            client.attach(unfinished)


def test_a_result_that_a_stop_cut_short_is_never_served_as_whole(ipc, folder):
    with fdcomm.Server(ipc, store=folder) as server, fdcomm.Client(ipc) as client:
        runner = fdcomm.Runner(server, count, step_ms=5)
        run = in_background(runner.run)
        request_id = client.submit("a")
        with client.attach(request_id) as stream:
            next(stream)
        runner.stop()
        run.result(PATIENCE)
    with engine(ipc, folder) as client, pytest.raises(fdcomm.Unavailable, match="shut down"):
        client.attach(request_id).wait()


def test_abort_expiry_and_eviction_remove_it_from_the_disk_too(ipc, folder):
    with engine(ipc, folder) as client:
        aborted = finished(client)
    with engine(ipc, folder, cache_bytes=20_000) as client:
        assert client.abort(aborted)
        evicted = finished(client, tokens=100)
        wait_until(lambda: saved(folder) == {evicted})
        later = {finished(client, tokens=100) for _ in range(4)}
        wait_until(lambda: saved(folder) and saved(folder) < later)
    with engine(ipc, folder, result_ttl=0.2, sync_interval=0.05) as client:
        expired = finished(client, id="soon")
        wait_until(lambda: client.control("get_metrics")["fdcomm_results_expired_total"])
    assert expired not in saved(folder)


def test_a_restart_gives_a_result_no_more_time(ipc, folder):
    with engine(ipc, folder) as client:
        gone = finished(client)
        nearly = finished(client)
    with contextlib.closing(Store(folder, Limits())) as store:
        sql(folder, f"UPDATE results SET expires_at = {time.time() + 100}")
        sql(folder, f"UPDATE results SET expires_at = 1 WHERE CAST(id AS TEXT) = '{gone}'")
        assert store.load(gone) is None
        assert 0 < store.load(nearly)[1] <= 100
    assert saved(folder) == {nearly}


def test_engines_share_a_folder(ipc, folder):
    with engine(f"{ipc}0", folder) as first, engine(f"{ipc}1", folder) as second:
        nodes = Nodes([first, second])
        with engine(f"{ipc}2", folder) as replaced:
            request_id = finished(replaced)
        wait_until(lambda: nodes.vitals()["up"] == 2)
        for reader in (first, second, nodes):
            assert text_of(reader.attach(request_id)) == counted("a", 3)
        assert nodes.abort(request_id)
        with pytest.raises(fdcomm.Aborted):
            nodes.attach(request_id)
    assert not saved(folder)


def test_stores_can_be_made_in_one_new_folder_at_once(folder, caplog):
    for making in [in_background(Store, folder, Limits()) for _ in range(6)]:
        making.result(PATIENCE).close()
    assert not caplog.records


def test_the_recorded_store_still_opens(ipc, folder):
    """Never record it again: a new format gets a file of its own, beside this one."""
    folder.mkdir()
    shutil.copy(RECORDED, folder / FILE_NAME)
    with engine(ipc, folder) as client:
        stream = client.attach("whole")
        outputs = list(stream)
        assert (text_of(outputs), stream.meta) == ("Café au lait", {"user": 7})
        assert outputs[0].logprobs == [{"token": "Café", "logprob": -0.5, "top": []}]
        assert outputs[-1].usage == {"prompt_tokens": 1, "completion_tokens": 3}
        with pytest.raises(fdcomm.EngineError, match="it broke"):
            client.attach("failed").wait()


def spoil_the_file(folder):
    (folder / FILE_NAME).write_bytes(b"not a database, " * 100)


def spoil_a_page(folder):
    with open(folder / FILE_NAME, "r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))


def make_it_newer(folder):
    """Its engine was killed, so the change is still in the write-ahead log."""
    change = f"database.execute('PRAGMA user_version = {FORMAT + 1}')"
    connect = "database = sqlite3.connect(sys.argv[1])"
    python("-c", f"import os, sqlite3, sys; {connect}; {change}; os._exit(0)", folder / FILE_NAME)


def make_it_anothers(folder):
    sql(folder, "ALTER TABLE results RENAME TO customers")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (spoil_the_file, "not a database"),
        (spoil_a_page, "damaged|malformed"),
        (make_it_newer, "a newer fdcomm"),
        (make_it_anothers, "another program's"),
    ],
)
def test_a_file_that_cannot_be_used_is_a_start_up_error_and_is_left_alone(
    ipc, folder, spoil, words
):
    with engine(ipc, folder) as client:
        finished(client)
    spoil(folder)
    before = (folder / FILE_NAME).read_bytes()
    with pytest.raises(fdcomm.ConfigError, match=words) as refusal:
        fdcomm.Server(ipc, store=folder)
    assert str(folder) in str(refusal.value)
    assert "name another with --store" in str(refusal.value)
    assert (folder / FILE_NAME).read_bytes() == before
    fdcomm.Server(ipc).close()  # the refusal left the address free


def test_a_damaged_result_is_not_served_and_the_others_are(ipc, folder, caplog):
    with engine(ipc, folder) as client:
        damaged = finished(client, "right")
        whole = finished(client)
    file = folder / FILE_NAME
    file.write_bytes(file.read_bytes().replace(b"right1", b"wrong1"))
    with engine(ipc, folder) as client:
        with pytest.raises(fdcomm.UnknownRequest):
            client.attach(damaged)
        assert text_of(client.attach(whole)) == counted("a", 3)
    assert "it is damaged" in caplog.text
    assert damaged not in caplog.text


def test_a_full_disk_stops_no_stream_and_saving_goes_on_when_there_is_room(
    ipc, folder, caplog, monkeypatch
):
    def open_on_a_small_disk(path, open_for_writing=store_module._open_for_writing):
        database = open_for_writing(path)
        database.execute("PRAGMA max_page_count = 8")
        return database

    monkeypatch.setattr(store_module, "_open_for_writing", open_on_a_small_disk)
    with engine(ipc, folder) as client:
        earlier = finished(client)
        wait_until(lambda: saved(folder))
        too_large = finished(client, "x" * 20_000)
        wait_until(lambda: "disk is full" in caplog.text)
        assert text_of(client.attach(too_large)) == counted("x" * 20_000, 3)
        later = finished(client)
    assert saved(folder) == {earlier, later}


def test_the_folder_is_made_private_unless_it_has_other_uses(ipc, folder, monkeypatch):
    folder.mkdir(0o755)
    monkeypatch.setenv("HOME", str(folder.parent))
    Store(f"~/{folder.name}", Limits()).close()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.chmod(0o755)
    (folder / "notes.txt").touch()
    refusals = {folder: "others can open it", folder / "notes.txt": "exists", "": "empty name"}
    for bad, words in refusals.items():
        with pytest.raises(fdcomm.ConfigError, match=words):
            fdcomm.Server(ipc, store=bad)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o755


@pytest.mark.parametrize("has_store", [False, True])
def test_only_an_engine_without_a_store_says_that_results_go_with_it(
    ipc, folder, caplog, has_store
):
    with engine(ipc, folder if has_store else None) as client:
        request_id = client.submit("a", max_tokens=1)
        wait_until(lambda: client.status(request_id)["state"] == "finished")
    assert ("unread" in caplog.text) != has_store
