"""Run the trials in turn, round after round, and keep each round's figures."""

from __future__ import annotations

import os
import time
from typing import Callable, NamedTuple

from .report import number

MOST_FAILURES = 2  # of one trial. Then it is left out, as each may have been a long wait.


class Trial(NamedTuple):
    """One run of one contender, which gives figures by name."""

    who: str
    function: Callable
    arguments: dict
    skipped: str | None = None  # why it can't run
    commit: str | None = None  # whose fdcomm it runs, if not the checkout's

    @property
    def work(self):
        return f"{self.function.__qualname__} {sorted(self.arguments.items())}"

    @property
    def key(self):
        return self.work, self.commit

    def at(self, commit):
        return self._replace(who=commit, commit=commit)


class Row(NamedTuple):
    """One figure of our trial, compared with that of each other."""

    name: str
    title: str
    figure: str
    ours: Trial
    others: list[Trial]
    rounds: int = 3  # unless it is a main row, so that a whole run takes under half an hour


def in_order(rows):
    """Each trial once. Another commit's comes right before the checkout's, as the speed drifts."""
    alike = {}
    for row in rows:
        for trial in (row.ours, *row.others):
            if not row.ours.skipped and not trial.skipped:
                alike.setdefault(trial.work, {}).setdefault(trial.commit, (row, trial))
    return [each for commits in alike.values() for each in reversed(commits.values())]


def measure(rows, trees):
    """For each trial's key, its figures in each round, or None where it has none."""
    order = in_order(rows)
    runs = {trial.key: [] for _, trial in order}
    rounds = max(row.rounds for row in rows)
    for turn in range(1, rounds + 1):
        due = {each.key for row in rows if turn <= row.rounds for each in (row.ours, *row.others)}
        for row, trial in order:
            if trial.key not in due:
                continue
            figures = None
            if runs[trial.key].count(None) < MOST_FAILURES:
                start = time.monotonic()
                figures, said = _run(trial, trees[trial.commit])
                seconds = time.monotonic() - start
                print(
                    f"{turn}/{rounds} {seconds:4.1f}s {row.name}, {trial.who}: {said}", flush=True
                )
            runs[trial.key].append(figures)
        order.reverse()  # so that a drift favours nobody
    return runs


def _run(trial, tree):
    before = os.getcwd()
    os.chdir(tree)  # contenders import from the current folder
    try:
        figures = trial.function(**trial.arguments)
    except Exception as error:  # whatever it is, the other trials' figures are still good
        return None, f"FAILED: {type(error).__name__}: {error}"
    finally:
        os.chdir(before)
    return figures, " ".join(f"{name}={number(value)}" for name, value in figures.items())
