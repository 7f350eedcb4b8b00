"""From the figures of a run to tables, for the terminal and for the docs."""

import math
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from statistics import median

import zmq

BEGIN = "<!-- begin: written by the benchmark -->"
END = "<!-- end: written by the benchmark -->"
COLUMNS = ["Row", "Measure", "fdcomm", "Against", "Ratio", "Target", "Result"]
UNITS = {"us": " µs", "ms": " ms", "mib": " MiB", "percent": "%"}


class Result:
    """One row, from the figures of each round and the failures, both by the key of their trial."""

    def __init__(self, row, runs, failures):
        self.row = row
        self.failure = failures.get(row.ours.key) or failures.get(row.theirs.key)
        self.ours, self.theirs = (
            [run[row.figure] for run in runs.get(each.key, ())] for each in (row.ours, row.theirs)
        )
        self.ratio = None
        self.ratios = []
        if self.ours and self.theirs and not self.failure:
            top, bottom = (self.theirs, self.ours) if row.word else (self.ours, self.theirs)
            self.ratio = median(top) / median(bottom)
            self.ratios = [a / b for a, b in zip(top, bottom)]

    @property
    def verdict(self):
        row = self.row
        if skip_reason(row):
            return "skipped"
        if self.failure:
            return "FAILED"
        if row.under is not None:
            return "met" if median(self.ours) < row.under else "SHORT"
        if row.at_least is None and row.at_most is None:
            return ""
        return "met" if (row.at_least or 0) <= self.ratio <= (row.at_most or math.inf) else "SHORT"

    def cells(self):
        row = self.row
        unit = UNITS.get(self.row.figure.rpartition("_")[2], "")
        times = f"× {row.word}".rstrip()
        targets = {
            f"≥ {row.at_least}×": row.at_least,
            f"≤ {row.at_most}×": row.at_most,
            f"< {row.under}{unit}": row.under,
        }
        target = next((text for text, bound in targets.items() if bound is not None), "")
        if self.verdict in ("skipped", "FAILED"):
            return [f"`{row.name}`", row.title, "", row.theirs.who, "", target, self.verdict]
        ours = _spread(median(self.ours), self.ours, unit)
        theirs = _spread(median(self.theirs), self.theirs, unit) if self.theirs else "skipped"
        return [
            f"`{row.name}`",
            row.title,
            ours if row.ours.who == "fdcomm" else f"{row.ours.who}: {ours}",
            f"{row.theirs.who}: {theirs}",
            _spread(self.ratio, self.ratios, times) if self.ratios else "",
            target,
            self.verdict,
        ]


def skip_reason(row):
    return row.ours.skipped or (row.theirs.skipped if row.under is None else None)


def number(value):
    """Three significant digits."""
    value = float(f"{value:.3g}")
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _spread(middle, values, unit):
    return f"{number(middle)}{unit}" + (
        f" ({number(min(values))}–{number(max(values))})" if len(values) > 1 else ""
    )


def as_text(sections):
    """Without the titles, so that a line fits a terminal."""
    lines = [COLUMNS, *(result.cells() for results in sections.values() for result in results)]
    lines = [[name.strip("`"), *rest] for name, _, *rest in lines]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def as_markdown(sections):
    parts = []
    for heading, results in sections.items():
        lines = [COLUMNS, ["---"] * len(COLUMNS), *(result.cells() for result in results)]
        if not any(line[-1] for line in lines[2:]):
            lines = [line[:-2] for line in lines]
        parts += [f"### {heading}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(parts)


def machine(free_threaded_version, with_dynamo):
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = found[1] if found else platform.machine()
    cores = len(os.sched_getaffinity(0))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel = platform.release().partition("-")[0]
    pythons = platform.python_version()
    if free_threaded_version:
        pythons += f" and free-threaded {free_threaded_version}"
    peers = ["FastAPI", "uvicorn", "uvloop", "msgpack", "LitServe"]
    if with_dynamo:
        peers.append("ai-dynamo")
    return (
        f"{cores} cores ({processor}), {memory:.0f} GiB, Linux {kernel}; "
        f"Python {pythons}, pyzmq {zmq.__version__}, libzmq {zmq.zmq_version()}; "
        + ", ".join(f"{name} {version(name)}" for name in peers)
    )


def rewrite(page, block):
    """Replace what stands between the page's two marks."""
    before, _, rest = page.read_text("utf-8").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise SystemExit(f"{page} lacks the marks {BEGIN} and {END}")
    page.write_text(f"{before}{BEGIN}\n\n{block}\n\n{END}{after}", "utf-8")
