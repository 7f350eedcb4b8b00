"""The commands' log: it never blocks, and shares a process with the engine's own."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest

from fdcomm.commands import logs

from ..faults import proc
from ..support import PATIENCE, ROOT, Http, free_port, wait_until
from .support import OBEDIENT, answer, answer_when_back, serve, write_engine


def full_pipe():
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(write_end, b"\n" * 512)
    os.set_blocking(write_end, True)
    return open(read_end), open(write_end, "w")


def test_lines_that_nobody_reads_are_dropped_and_counted(monkeypatch):
    monkeypatch.setattr(logs, "WAITING_BYTES", 100)
    reader, writer = full_pipe()
    with reader, writer:
        printer = logs.Printer(writer.fileno())
        printer.start()
        for number in range(1000):
            printer.write(f"line {number:04}")
        assert printer.dropped == 990
        lines = (line.strip() for line in reader if line.strip())
        assert [next(lines) for _ in range(10)] == [f"line {number:04}" for number in range(10)]
        assert "990 lines were dropped" in next(lines)
        printer.write("more")
        assert next(lines) == "more"


@pytest.mark.parametrize("mark", ["\n", "\r\n", "\r", "\x0b", "\x1b[1G", "\x85", "\u2028"])
def test_a_message_can_not_pass_for_another_line(mark):
    first, *rest = logs.as_one_entry(f"café{mark}fdcomm: forged").splitlines()
    assert first.startswith("café")
    assert first.isprintable()
    assert rest == (["  | fdcomm: forged"] if "\n" in mark else [])


def test_a_full_pipe_holds_up_no_call_no_restart_and_no_stop(tmp_path):
    engine = write_engine(tmp_path, OBEDIENT)
    command = [sys.executable, "-m", "fdcomm", "serve", "--engine", engine]
    command += ["--port", "0", "--grace", "0.3", "--trace"]
    reader, writer = full_pipe()
    with reader, writer:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=writer, cwd=ROOT)
        try:
            web = Http(int(re.search(rb":(\d+) ", process.stdout.readline())[1]))
            assert answer(web, "raise") is None
            for death in ("crash", "complain"):
                assert answer(web, death) is None
                answer_when_back(web)
            assert web.metrics()["fdcomm_log_lines_dropped_total"] == 0  # they wait, so far
            process.send_signal(signal.SIGTERM)
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
            process.communicate()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs /dev/full")
def test_with_its_streams_closed_or_full_it_serves_and_counts_the_lost_lines(tmp_path):
    port = free_port()
    program = ["sh", "-c", 'exec "$@" <&- >&- 2>/dev/full', "sh", sys.executable, "-m", "fdcomm"]
    with serve(write_engine(tmp_path, OBEDIENT), "--port", port, program=program) as process:
        wait_until(lambda: proc.listeners(process.pid), "the port to open")
        web = Http(port)
        assert answer_when_back(web).startswith("one")
        assert os.readlink(f"/proc/{process.pid}/fd/1") == os.devnull
        wait_until(lambda: web.metrics()["fdcomm_log_lines_dropped_total"], "the call's line")


CONFIGURES_LOGGING = """
    import logging, logging.config, sys

    logging.basicConfig(level=logging.INFO, format="theirs: %(message)s")
    logging.info("%s %s %s", sys.flags.optimize, sys.warnoptions, sys._xoptions)

    def model(request):
        logging.config.dictConfig({"version": 1})  # disables every logger that there is
        print("printed, unflushed")
        try:
            raise KeyError("inner words")
        except KeyError as error:
            raise RuntimeError("outer words\\nfdcomm: forged") from error
        yield
"""


def test_an_engine_has_its_own_logging_and_the_interpreters_options(tmp_path):
    engine = write_engine(tmp_path, CONFIGURES_LOGGING)
    options = ["-I", "-O", "-W", "ignore", "-X", "mine=1"]  # -I hides PYTHONPATH from the child
    host = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from fdcomm.cli import main; main()"
    program = [sys.executable, *options, "-c", host]
    with serve(engine, "--log-level", "error", program=program) as process:
        assert answer(process.http()) is None
        process.signal(signal.SIGTERM)
        assert process.wait() == 0
        output = process.output
    assert re.findall("theirs: .*", output) == ["theirs: 1 ['ignore'] {'mine': '1'}"]
    assert re.search(r"^fdcomm: \d{4}-\S+Z ERROR \[engine\] ", output, re.MULTILINE)
    assert "\n  | fdcomm: forged" in output
    assert "\nfdcomm: forged" not in output
    assert re.search("KeyError: .*inner words", output)
    assert re.search("RuntimeError: .*outer words", output)
    assert "printed, unflushed" in output
    assert " INFO " not in output
