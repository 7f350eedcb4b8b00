"""The benchmark's order and arithmetic, with trials that only give set figures."""

import pytest

from ..bench import report, rounds, trees
from ..bench.rounds import Row, Trial
from ..bench.work import Failed


def giving(who, *figures):
    """A trial with these figures in turn. It fails in place of a None."""
    left = list(figures)

    def run(name):
        figure = left.pop(0)
        if figure is None:
            raise Failed("a token was lost")
        return {"cpu_us": figure}

    return Trial(who, run, {"name": who})


def table_of(*rows):
    runs = rounds.measure(rows, {None: "."})
    return [line[2:] for line in report.lines(rows, runs)]


def test_a_ratio_is_the_median_of_the_rounds_ratios():
    row = Row("a", "", "cpu_us", giving("fdcomm", 1, 2, 10), [giving("peer", 4, 3, 20)])
    assert table_of(row) == [
        ["2.00 µs (1.00–10.0)", "peer: 4.00 µs (3.00–20.0)", "2.00× less (1.50–4.00)", "3"]
    ]


def test_a_failure_costs_only_its_own_round():
    others = [giving("flaky", 1, None, 1), giving("broken", None, None)]
    [flaky, broken] = table_of(Row("a", "", "cpu_us", giving("fdcomm", 2, 9, 4), others))
    assert "FAILED" in flaky[1]
    assert flaky[2:] == ["3.00× more (2.00–4.00)", "2"]
    assert broken[1:] == ["broken: FAILED", "", "0"]


def test_rows_share_a_trial_and_each_has_its_own_rounds():
    ours = giving("fdcomm", 1, 2, 3)
    long = Row("a", "", "cpu_us", ours, [giving("peer", 1, 1, 1)])
    short = Row("b", "", "cpu_us", ours, [giving("slow", 1)], rounds=1)
    assert table_of(long, short)[1] == ["1.00 µs", "slow: 1.00 µs", "1.00× more", "1"]


def test_a_commit_runs_next_to_the_checkout():
    ours = giving("fdcomm")
    first = Row("a", "", "cpu_us", ours, [giving("peer")])
    second = Row("b", "", "cpu_us", ours, [ours.at("abc")])
    assert [trial.who for _, trial in rounds.in_order([first, second])] == ["abc", "fdcomm", "peer"]


def test_a_commit_needs_a_git_checkout(monkeypatch, tmp_path):
    monkeypatch.setattr(trees, "ROOT", tmp_path)
    with pytest.raises(Failed, match="a git checkout"):
        trees.resolve("HEAD")
