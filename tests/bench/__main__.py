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

from . import chart, report, rows
from .processes import PATIENCE, ROOT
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
    """Its path, its version, and why it can't be used if it can't."""
    names = [given] if given else [f"python3.{minor}t" for minor in range(20, 12, -1)]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        return (
            None,
            None,
            f"can't run {given}"
            if given
            else "no python3.Nt is on PATH: give --free-threaded PATH",
        )
    path = os.path.abspath(path)
    probe = subprocess.run(
        [path, "-Ec", GIL_PROBE], cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE
    )
    if probe.returncode:
        return None, None, f"{path} won't do: " + probe.stderr.strip().rpartition("\n")[2]
    return path, probe.stdout.strip(), None


def measure(chosen, rounds):
    """Each round runs every trial once, and every other round goes backwards, so that drift favours nobody."""
    trials = {}
    for row in chosen:
        for trial in (row.ours, row.theirs):
            if not report.skip_reason(row) and not trial.skipped:
                trials.setdefault(trial.key, (row, trial))
    runs = defaultdict(list)
    failures = {}
    for turn in range(rounds):
        for row, trial in list(trials.values())[:: -1 if turn % 2 else 1]:
            if trial.key in failures:
                continue
            start = time.monotonic()
            try:
                figures = trial.function(**trial.arguments)
            except (Failed, OSError) as error:
                said = failures[trial.key] = f"FAILED: {error}"
            else:
                runs[trial.key].append(figures)
                said = " ".join(f"{name}={report.number(value)}" for name, value in figures.items())
            print(
                f"{turn + 1}/{rounds} {time.monotonic() - start:4.1f}s {row.name}, {trial.who}: {said}",
                flush=True,
            )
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


def main():
    parser = make_parser()
    args = parser.parse_args()
    rounds = (1 if args.quick else 3) if args.rounds is None else args.rounds
    if rounds < 1:
        parser.error("--rounds must be 1 or more")
    if args.write and (args.quick or args.only != "*"):
        parser.error("--write takes a whole run, without --quick or --only")
    if args.peer and not os.path.isfile(os.path.join(args.peer, "fastdeploy_peer.py")):
        parser.error(f"{args.peer} has no fastdeploy_peer.py")
    if sys.platform != "linux" or sys.version_info < (3, 10):
        parser.error("the benchmark needs Linux, and Python 3.10 or later")
    python, python_version, no_python = find_free_threaded(args.free_threaded)
    if args.free_threaded and no_python:
        parser.error(no_python)

    peer, no_peer = (
        (os.path.abspath(args.peer), None)
        if args.peer
        else (None, "FastDeploy's classes need --peer")
    )
    sections = rows.sections(args.quick, no_peer, peer, no_python, python)
    every = [row for each in sections.values() for row in each]
    names = set()
    for pattern in args.only.split(","):
        if not (found := fnmatch.filter([row.name for row in every], pattern)):
            parser.error(f"no row is named {pattern!r}: see --list")
        names.update(found)
    chosen = [row for row in every if row.name in names]
    if args.list:
        print("\n".join(f"{row.name:20}{row.title}, against {row.theirs.who}" for row in chosen))
        return 0

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that no server is left
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))  # the servers inherit it
    machine = report.machine(python_version)
    start = time.monotonic()
    print(f"{machine}\nLoad average at the start: {os.getloadavg()[0]:.2f}\n")
    runs, failures = measure(chosen, rounds)
    results = {
        heading: [report.Result(row, runs, failures) for row in each if row.name in names]
        for heading, each in sections.items()
    }
    print(f"\n{report.as_text(results)}\n")
    for row in chosen:
        if reason := row.ours.skipped or row.theirs.skipped:
            print(
                f"Skipped {row.name if report.skip_reason(row) else f'the peer of {row.name}'}: {reason}"
            )
    verdicts = Counter(
        result.verdict or "without a target" for each in results.values() for result in each
    )
    print(
        ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()),
        f"in {time.monotonic() - start:.0f} s",
    )
    if args.quick:
        print("--quick shows only that the rows run: its figures and marks mean nothing.")
    if args.write and failures:
        print("Nothing is written, because a trial failed.")
    elif args.write:
        write(results, rounds, machine)
        print(f"Wrote {PAGE.relative_to(ROOT)} and {CHART.relative_to(ROOT)}.")
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
