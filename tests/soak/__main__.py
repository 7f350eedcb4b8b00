"""`make soak`: the tests in tests/faults again, with the real limits, their time bounds and their full sizes."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

from ..support import ROOT

WAITS = "test_long_waits"
CUTS = "test_cut_links"
VOLUME = "test_volume"
BACKLOG = "never_reads"  # each keeps two cores busy and times a gap, so side by side they would time each other
# Each phase: its name, the tests in it, and how many run at once. The table has the time bounds, so it
# doesn't run beside the busy phases. The long waits sleep, so they run beside everything.
BACKGROUND = ("long waits", WAITS, 9)
PHASES = [
    ("fault table", f"not ({WAITS} or {CUTS} or {VOLUME} or {BACKLOG})", 6),
    ("backlogs", BACKLOG, 1),
    ("cuts", CUTS, 6),
    ("volume", VOLUME, 3),
]
NOTHING_SELECTED = 5  # pytest's exit status


class Phase:
    def __init__(self, name, selection, at_once, options, directory):
        self.name, self.report = name, Path(directory, f"{name}.xml")
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        selection = f"({selection}) and ({options.k})" if options.k else selection
        command = [
            sys.executable,
            "-m",
            "pytest",
            "tests/faults",
            "-q",
            "--tb=short",
            "-k",
            selection,
        ]
        command += [
            "-n",
            str(at_once),
            "--maxschedchunk=1",
            "--timeout=600",
            "-p",
            "no:cacheprovider",
        ]
        command += [f"--junitxml={self.report}", "-o", "junit_family=xunit1"]
        env = {**os.environ, "SOAK_SCALE": str(options.scale)}
        print(f"{name}: started", flush=True)
        self.process = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=self.log, stderr=subprocess.STDOUT
        )

    def finish(self):
        """Returns whether it passed."""
        passed = self.process.wait() in (0, NOTHING_SELECTED)
        self.log.seek(0)
        output = self.log.read().strip()
        print(f"{self.name}: {output.splitlines()[-1] if passed else output}", flush=True)
        return passed

    def figures(self):
        found = ElementTree.parse(self.report).iter("property") if self.report.exists() else []
        return [(each.get("name"), float(each.get("value"))) for each in found]


def print_figures(figures):
    values = {}
    for name, value in figures:
        values.setdefault(name, []).append(value)
    print("\nOver all modes; other than a total, each is the worst that was seen.")
    for name in sorted(values, key=lambda name: (name.startswith("total"), name)):
        figure = (
            f"{sum(values[name]):,.0f}" if name.startswith("total") else f"{max(values[name]):.2f}"
        )
        print(f"{figure:>10}  {name}")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument(
        "--scale", type=float, default=1.0, help="the share of the cuts, tokens and requests to run"
    )
    parser.add_argument(
        "-k", metavar="EXPRESSION", help="as pytest's; 'not long_waits' saves the five-minute waits"
    )
    options = parser.parse_args()
    if not options.scale > 0:
        parser.error("--scale must be above 0")
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        phases, results = [Phase(*BACKGROUND, options, directory)], []
        for phase in PHASES:
            phases.append(Phase(*phase, options, directory))
            results.append(phases[-1].finish())
        results.append(phases[0].finish())
        print_figures([figure for phase in phases for figure in phase.figures()])
    passed = all(results) and any(phase.process.returncode == 0 for phase in phases)
    print(f"\nThe soak {'passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
