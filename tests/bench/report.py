"""From the figures of a run to a table, for the terminal and for the docs."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from statistics import median

import zmq

BEGIN = "<!-- begin: written by the benchmark -->"
END = "<!-- end: written by the benchmark -->"
COLUMNS = ["Row", "Measure", "fdcomm", "Against", "Ratio", "Rounds"]
UNITS = {"us": " µs", "ms": " ms", "mib": " MiB", "percent": "%"}


def lines(rows, runs):
    """The table's cells: a line for each contender that a row is compared with."""
    for row in rows:
        if row.ours.skipped:
            continue
        ours = _figures(row, row.ours, runs)
        named = "" if row.ours.who == "fdcomm" else f"{row.ours.who}: "
        first_cells = [f"`{row.name}`", row.title, named + _summary(row, ours)]
        for other in row.others:
            if other.skipped:
                yield [*first_cells, f"{other.who}: skipped", "", ""]
            else:
                theirs = _figures(row, other, runs)
                pairs = [pair for pair in zip(ours, theirs) if all(pair)]
                against = f"{other.who}: {_summary(row, theirs)}"
                yield [*first_cells, against, _ratio(pairs), str(len(pairs))]
            first_cells = ["", "", ""]


def _figures(row, trial, runs):
    return [None if run is None else run[row.figure] for run in runs[trial.key][: row.rounds]]


def _summary(row, figures):
    good = [each for each in figures if each is not None]
    if not good:
        return "FAILED"
    text = _spread(good, UNITS.get(row.figure.rpartition("_")[2], ""))
    if len(good) < len(figures):
        text += ", and a round FAILED"
    return text


def _ratio(pairs):
    """The median of the rounds' ratios, with their range."""
    ratios = [ours / theirs for ours, theirs in pairs]
    if not ratios:
        return ""
    if median(ratios) < 1:
        return _spread([1 / each for each in ratios], "× less")
    return _spread(ratios, "× more")


def number(value):
    """Three significant digits."""
    value = float(f"{value:.3g}")
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _spread(values, unit):
    text = f"{number(median(values))}{unit}"
    if len(values) > 1:
        text += f" ({number(min(values))}–{number(max(values))})"
    return text


def as_text(table):
    """Without the titles, so that a line fits a terminal."""
    table = [[name.strip("`"), *rest] for name, _, *rest in [COLUMNS, *table]]
    widths = [max(map(len, column)) for column in zip(*table)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)


def as_markdown(table):
    table = [COLUMNS, ["---"] * len(COLUMNS), *table]
    return "\n".join(f"| {' | '.join(line)} |" for line in table)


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
