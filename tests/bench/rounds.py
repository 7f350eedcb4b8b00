"""Run the trials in turn, round after round, and keep each round's figures."""

import os
import time

from .report import number

MOST_FAILURES = 2  # of one trial. Then it is left out, as each may have been a long wait.


def in_order(rows):
    """Each trial once. Another commit's comes right before the checkout's, as the speed drifts."""
    alike = {}
    for row in rows:
        for trial in (row.ours, *row.others):
            if not row.ours.skipped and not trial.skipped:
                alike.setdefault(trial.work, {}).setdefault(trial.commit, (row, trial))
    return [each for commits in alike.values() for each in reversed(commits.values())]


def measure(rows, rounds, trees):
    """For each trial's key, its figures in each round, or None where it has none."""
    order = in_order(rows)
    runs = {trial.key: [] for _, trial in order}
    for turn in range(1, rounds + 1):
        for row, trial in order:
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
