"""Run fdcomm and its peers in turn, and compare them. docs/performance.md has the method."""

import argparse
import fnmatch
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from ..support import ROOT
from . import model_trials, report, rounds, rows, trees
from .processes import PATIENCE
from .work import Failed

PAGE = ROOT / "docs/performance.md"
FEWEST_ROUNDS = 7  # beside a commit, whose difference may be smaller than one round's noise
GIL_PROBE = """
import platform, sys, fdcomm.cli, fdcomm.web.server
if getattr(sys, "_is_gil_enabled", lambda: True)():
    sys.exit("its GIL is on")
print(platform.python_version())
"""


def make_parser():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    add = parser.add_argument
    add("--only", metavar="A,B", help="rows by name, or by a pattern such as 'cpu-*'")
    add("--list", action="store_true", help="name the rows and stop")
    add(
        "--against",
        metavar="COMMIT",
        help="compare with this commit in place of the peers, or as well as them with --write",
    )
    add(
        "--rounds",
        type=int,
        metavar="N",
        help=f"rounds of the main or the named rows (default {FEWEST_ROUNDS}, or 1 with --quick)",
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
    add("--write", action="store_true", help="rewrite the table of docs/performance.md")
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


def parse(parser):
    args = parser.parse_args()
    if args.rounds is None:
        args.rounds = 1 if args.quick else FEWEST_ROUNDS
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if args.write and (args.quick or args.only):
        parser.error("--write takes a whole run, without --quick or --only")
    if args.against is not None:
        if args.rounds < FEWEST_ROUNDS and not args.quick:
            parser.error(f"--against takes {FEWEST_ROUNDS} rounds or more, except with --quick")
        try:
            args.against = trees.resolve(args.against)
        except Failed as error:
            parser.error(str(error))
    if args.peer:
        args.peer = os.path.abspath(args.peer)
        if not os.path.isfile(os.path.join(args.peer, "fastdeploy_peer.py")):
            parser.error(f"{args.peer} has no fastdeploy_peer.py")
    if sys.platform != "linux" or sys.version_info < (3, 10):
        parser.error("the benchmark needs Linux, and Python 3.10 or later")
    return args


def named(parser, every, patterns):
    """The rows that these patterns name."""
    names = set()
    for pattern in patterns.split(","):
        found = fnmatch.filter([row.name for row in every], pattern)
        if not found:
            parser.error(f"no row is named {pattern!r}: see --list")
        names.update(found)
    return [row for row in every if row.name in names]


def choose(parser, args, every):
    """The rows to run, each with its rounds and the contenders that it is compared with."""
    main_rows = named(parser, every, args.only or rows.MAIN_ROWS)
    is_whole = args.write or not (args.only or args.against)
    chosen = []
    for row in every:
        if row in main_rows:
            commit = [row.ours.at(args.against)] if args.against else []
            peers = row.others if args.write or not args.against else []
            chosen.append(row._replace(others=commit + peers, rounds=args.rounds))
        elif is_whole:
            chosen.append(row._replace(rounds=min(row.rounds, args.rounds)))
    return chosen


def measure(chosen, args, free_threaded):
    pythons = [free_threaded] if free_threaded else []
    with tempfile.TemporaryDirectory(prefix="bench-trees-") as folder:
        folders = {None: Path(folder, "ours")}
        if args.against:
            folders[args.against] = Path(folder, "base")
        for commit, tree in folders.items():
            trees.make(tree, commit, pythons)
        return rounds.measure(chosen, folders)


def say_skipped(chosen):
    trials = [trial for row in chosen for trial in (row.ours, *row.others)]
    for who, reason in {trial.who: trial.skipped for trial in trials if trial.skipped}.items():
        print(f"Skipped {who}: {reason}")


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
    every = list(rows.Table(args.quick, args.peer, python, missing).rows())
    chosen = choose(parser, args, every)
    if args.list:
        for row in chosen:
            others = ", ".join(other.who for other in row.others)
            print(f"{row.name:22}{row.title}: {row.ours.who} against {others}")
        return 0

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that no server is left
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))  # the servers inherit it
    machine = report.machine(python_version, with_dynamo="Dynamo" not in missing)
    print(f"{machine}\nLoad average at the start: {os.getloadavg()[0]:.2f}\n")
    start = time.monotonic()
    runs = measure(chosen, args, python)
    table = list(report.lines(chosen, runs))
    print(f"\n{report.as_text(table)}\n")
    say_skipped(chosen)
    failures = sum(None in each for each in runs.values())
    print(f"{len(runs)} trials, of which {failures} failed, in {time.monotonic() - start:.0f} s")
    if args.quick:
        print("--quick shows only that the rows run: its figures mean nothing.")
    if args.write:
        report.rewrite(PAGE, f"Machine: {machine}.\n\n{report.as_markdown(table)}")
        print(f"Wrote {PAGE.relative_to(ROOT)}.")
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
