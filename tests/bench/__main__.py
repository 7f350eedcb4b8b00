"""Run fdcomm and its peers in turn, and compare them. docs/performance.md has the method."""

import argparse
import fnmatch
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from importlib.util import find_spec

from ..support import ROOT
from . import chart, model_trials, report, rows
from .processes import PATIENCE
from .work import Failed

PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/performance.svg"
GIL_PROBE = """
import platform, sys, fdcomm.cli, fdcomm.web.server
if getattr(sys, "_is_gil_enabled", lambda: True)():
    sys.exit("its GIL is on")
print(platform.python_version())
"""


def make_parser():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    add = parser.add_argument
    add("--only", default="*", metavar="A,B", help="rows by name, or by a pattern such as 'cpu-*'")
    add("--list", action="store_true", help="name the rows and stop")
    add(
        "--rounds",
        type=int,
        metavar="N",
        help="runs of each contender (default 3, or 1 with --quick)",
    )
    add(
        "--quick",
        action="store_true",
        help="a tiny scale, to see that all runs; the figures mean nothing",
    )
    add("--peer", metavar="FOLDER", help="has fastdeploy_peer.py and FastDeploy's files")
    add(
        "--free-threaded",
        metavar="PATH",
        help="a free-threaded Python with pyzmq (default: one on PATH)",
    )
    add(
        "--write",
        action="store_true",
        help="rewrite the tables of docs/performance.md, and its chart",
    )
    return parser


def find_free_threaded(given):
    """Its path and its version. Raises Failed if there is none that will do."""
    names = [given] if given else [f"python3.{minor}t" for minor in range(20, 12, -1)]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        raise Failed(f"none of {', '.join(names)} can be run: give --free-threaded PATH")
    command = [os.path.abspath(path), "-Ec", GIL_PROBE]
    probe = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    if probe.returncode:
        raise Failed(f"{path} won't do: {probe.stderr.strip().splitlines()[-1]}")
    return command[0], probe.stdout.strip()


def find_missing(peer):
    """Why each optional contender that can't run here can't."""
    missing = {}
    if peer is None:
        missing["FastDeploy"] = "FastDeploy's classes need --peer"
    if not (find_spec("dynamo") and find_spec("dynamo.frontend")):
        missing["Dynamo"] = "Dynamo didn't install here"
    if not model_trials.PYTHON.exists():
        missing["served"] = "the model needs the environment that make test-real sets up"
        missing["called directly"] = missing["served"]
    return missing


def measure(chosen, rounds):
    """Each round runs every trial once. Every other one goes backwards, against drift."""
    trials = {}
    for row in chosen:
        for trial in (row.ours, row.theirs):
            if not report.skip_reason(row) and not trial.skipped:
                trials.setdefault(trial.key, (row, trial))
    order = list(trials.values())
    runs = defaultdict(list)
    failures = {}
    for turn in range(1, rounds + 1):
        for row, trial in order:
            if trial.key in failures:
                continue
            start = time.monotonic()
            try:
                figures = trial.function(**trial.arguments)
            except (Failed, OSError) as error:
                said = f"FAILED: {error}"
                failures[trial.key] = said
            else:
                runs[trial.key].append(figures)
                said = " ".join(f"{name}={report.number(value)}" for name, value in figures.items())
            seconds = time.monotonic() - start
            print(f"{turn}/{rounds} {seconds:4.1f}s {row.name}, {trial.who}: {said}", flush=True)
        order.reverse()
    return runs, failures


def write(results, rounds, machine):
    CHART.write_text(chart.draw([result for each in results.values() for result in each]), "utf-8")
    parts = [
        f"![fdcomm's ratio to each peer, beside its target]({CHART.name})",
        f"Machine: {machine}.",
        f"Rounds: {rounds}. A figure is the median, with the range in brackets.",
        report.as_markdown(results),
    ]
    report.rewrite(PAGE, "\n\n".join(parts))


def parse(parser):
    args = parser.parse_args()
    if args.rounds is None:
        args.rounds = 1 if args.quick else 3
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if args.write and (args.quick or args.only != "*"):
        parser.error("--write takes a whole run, without --quick or --only")
    if args.peer:
        args.peer = os.path.abspath(args.peer)
        if not os.path.isfile(os.path.join(args.peer, "fastdeploy_peer.py")):
            parser.error(f"{args.peer} has no fastdeploy_peer.py")
    if sys.platform != "linux" or sys.version_info < (3, 10):
        parser.error("the benchmark needs Linux, and Python 3.10 or later")
    return args


def choose(parser, sections, only):
    """The sections, with only the rows that these patterns name."""
    every = [row.name for each in sections.values() for row in each]
    names = set()
    for pattern in only.split(","):
        found = fnmatch.filter(every, pattern)
        if not found:
            parser.error(f"no row is named {pattern!r}: see --list")
        names.update(found)
    return {title: [row for row in each if row.name in names] for title, each in sections.items()}


def summarise(chosen, results, seconds):
    print(f"\n{report.as_text(results)}\n")
    for row in chosen:
        reason = row.ours.skipped or row.theirs.skipped
        if reason:
            what = row.name if report.skip_reason(row) else f"the peer of {row.name}"
            print(f"Skipped {what}: {reason}")
    verdicts = Counter(result.verdict for each in results.values() for result in each)
    counts = [f"{count} {verdict or 'without a target'}" for verdict, count in verdicts.items()]
    print(f"{', '.join(counts)} in {seconds:.0f} s")


def main():
    parser = make_parser()
    args = parse(parser)
    missing = find_missing(args.peer)
    python = python_version = None
    try:
        python, python_version = find_free_threaded(args.free_threaded)
    except Failed as error:
        if args.free_threaded:
            parser.error(str(error))
        missing["free-threaded"] = str(error)
    table = rows.Table(args.quick, args.peer, python, missing)
    sections = choose(parser, table.sections(), args.only)
    chosen = [row for each in sections.values() for row in each]
    if args.list:
        for row in chosen:
            print(f"{row.name:22}{row.title}, {row.ours.who} against {row.theirs.who}")
        return 0

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that no server is left
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))  # the servers inherit it
    machine = report.machine(python_version, with_dynamo="Dynamo" not in missing)
    print(f"{machine}\nLoad average at the start: {os.getloadavg()[0]:.2f}\n")
    start = time.monotonic()
    runs, failures = measure(chosen, args.rounds)
    results = {
        title: [report.Result(row, runs, failures) for row in each]
        for title, each in sections.items()
    }
    summarise(chosen, results, time.monotonic() - start)
    if args.quick:
        print("--quick shows only that the rows run: its figures and marks mean nothing.")
    if args.write and failures:
        print("Nothing is written, because a trial failed.")
    elif args.write:
        write(results, args.rounds, machine)
        print(f"Wrote {PAGE.relative_to(ROOT)} and {CHART.relative_to(ROOT)}.")
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
