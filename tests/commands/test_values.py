"""A value as people type it gives the clean result, or a start-up error that names the cause."""

import os
import threading

import pytest

from fdcomm import ConfigError
from fdcomm.commands import values

from .support import parse


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("flag", "typed", "meant"),
    [
        ("--cache-bytes", "4096", 4096),
        ("--cache-bytes", "512M", 512 * 2**20),
        ("--cache-bytes", "512 MiB", 512 * 2**20),
        ("--cache-bytes", "512mb", 512_000_000),
        ("--cache-bytes", "1.5g", 3 * 2**29),
        ("--body-bytes", "1e6", 1_000_000),
        ("--header-bytes", "64k\r", 65536),
        ("--grace", "2.5", 2.5),
        ("--grace", "500ms", 0.5),
        ("--result-ttl", "5m", 300),
        ("--result-ttl", "1h", 3600),
        ("--max-waiting-time", "-1", -1),
        ("--restart-unhealthy", "30s", 30),
        ("--restart-unhealthy", "0", 0),
        ("--keepalive", "15s", 15),
        ("--step-ms", "20ms", 20),
        ("--batch-wait-ms", "0.1s", 100),
        ("--port", " 8080\r", 8080),
        ("--host", "[::1]", "::1"),
        ("--host", "localhost\n", "localhost"),
        ("--host", "*", "0.0.0.0"),
        ("--mode", "PER_QUERY", "per-query"),
        ("--dialect", "FastDeploy", "fastdeploy"),
        ("--log-level", "WARNING", "warning"),
        ("--model", "tiny\r", "tiny"),
        ("--model", "", None),
        ("--engine-arg", "url=a=b", [["url", "a=b"]]),
    ],
)
def test_a_value_means_what_it_looks_like(flag, typed, meant):
    value = getattr(parse("serve", flag, typed), flag[2:].replace("-", "_"))
    assert value == meant


def test_a_tilde_is_the_home_directory(tmp_path):
    args = parse(
        "engine", "--bind=ipc://x", "--engine=~/m.py:m", "--corpus=~/c", "--engine-arg=w=~/w"
    )
    assert args.engine == f"{tmp_path}/m.py:m"
    assert args.corpus == f"{tmp_path}/c"
    assert args.engine_arg == [["w", f"{tmp_path}/w"]]


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("serve --cache-bytes lots", "512M"),
        ("serve --cache-bytes 1.024", "512M"),
        ("serve --cache-bytes 1,024", "512M"),
        ("serve --cache-bytes inf", "512M"),
        ("serve --cache-bytes=", "512M"),
        ("serve --grace 1,5", "2.5"),
        ("serve --grace 5M_", "30s"),
        ("serve --max-batch 1k", "--max-batch"),
        ("serve --host localhost:8000", "--port"),
        ("serve --host http://localhost", "leave out http://"),
        ("serve --engine-arg =1", "KEY=VALUE"),
        ("serve --log-error-text", "--log-error-text"),
        ("serve --log-level loud", "warning"),
        ("http --connect ipc://a,ipc://b", "its own flag"),
        ("complete --connect ipc://a --temperature 0,7 x", "--temperature"),
    ],
)
def test_a_value_that_can_not_be_read_gets_a_hint(capsys, line, hint):
    with pytest.raises(SystemExit):
        parse(*line.split())
    assert hint in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve --grace nan", "grace"),
        ("serve --workers 0", "--workers must be from 1 to 256"),
        ("serve --workers 2 --mode per-step", "one client at a time"),
        ("serve --replicas 0", "--replicas must be from 1 to 256"),
        ("serve --replicas 2 --split", "--split"),
        ("serve --replicas 2 --dialect fastdeploy", "fastdeploy"),
        ("serve --split --dialect fastdeploy", "--split can't"),
        ("serve --retries 1 --dialect fastdeploy", "--retries can't"),
        ("engine --bind a --role decode --dialect fastdeploy", "--role can't"),
        ("engine --bind a --store kept --dialect fastdeploy", "--store can't"),
        ("http --connect a --connect b --dialect fastdeploy", "no second --connect"),
        ("http --connect ipc://a --connect ipc://./a", "given twice"),
        ("serve --retries 1 --split", "--retries"),
        ("serve --restart-unhealthy -1", "--restart-unhealthy"),
        ("serve --corpus /dev/null", "must be a file"),
        ("serve --corpus=", "--corpus is empty"),
        ("serve --store=", "--store is empty"),
        ("serve --host= --allow-anyone", "--host is empty"),
        ("serve --chat-template=", "--chat-template is empty"),
        ("http", "--connect"),
        ("http --connect ipc://a --connect ipc://b --reply-address ipc://c", "can't share"),
        ("http --prefill ipc://a --decode ipc://b --reply-bind ipc://c", "can't share"),
        ("http --connect ipc://a --workers 2 --reply-bind ipc://c", "can't share"),
        ("http --prefill ipc://p", "--decode"),
        ("http --workers 2 --connect ipc://e --reply-address tcp://127.0.0.1:1", "--reply-address"),
    ],
)
def test_flags_are_checked_before_anything_starts(line, cause):
    with pytest.raises(ConfigError, match=cause):
        parse(*line.split())


def test_an_unhealthy_engine_is_restarted_after_a_minute_by_default():
    assert parse("serve").restart_unhealthy == 60


TEMPLATE = "{{ messages }} é\n"


@pytest.mark.parametrize("text", [TEMPLATE, "<s>$prompt</s>", "{{ a / b.c }}" * 500])
def test_a_chat_template_may_be_given_as_text(text):
    assert values.chat_template(text) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_chat_template_is_read_from_its_file(tmp_path, encoding):
    (tmp_path / "chat").write_text(TEMPLATE, encoding)
    assert values.chat_template("~/chat") == TEMPLATE


def test_a_chat_template_is_read_from_a_pipe(tmp_path):
    os.mkfifo("pipe")
    write = (tmp_path / "pipe").write_text
    threading.Thread(target=write, args=[TEMPLATE, "utf-8"], daemon=True).start()
    assert values.chat_template("pipe") == TEMPLATE


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("templates/missing.jinja", "names no file"),
        ("chatml", "names no file"),
        ("dangling", "No such file"),
        ("folder", "Is a directory"),
        ("empty", "is empty"),
        ("wide", "UTF-8"),
    ],
)
def test_a_chat_template_that_can_not_be_read_is_named(tmp_path, path, cause):
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "folder").mkdir()
    (tmp_path / "empty").touch()
    (tmp_path / "wide").write_text(TEMPLATE, "utf-16")
    with pytest.raises(ConfigError, match=f"{path}.*{cause}"):
        values.chat_template(path)
