"""How `make test-matrix` finds interpreters and reports on them."""

import os
import sys

import pytest

from .. import matrix
from ..matrix import Python


def test_each_row_gets_the_newest_interpreter_that_fits_it():
    old = Python("b", (3, 8, 18), False)
    new = Python("d", (3, 13, 0), False)
    free = Python("e", (3, 14, 1), True)
    others = {
        Python("a", (3, 7, 9), False),
        Python("c", (3, 9, 2), False),
        Python("z", (3, 8, 2), False),
    }
    assert [row.python for row in matrix.choose({old, new, free, *others})] == [old, new, free]
    assert [row.python for row in matrix.choose({new})] == [None, new, None]


@pytest.mark.parametrize("directory", ["path", "pyenv/versions/3.x/bin"])
def test_an_interpreter_is_found_and_a_broken_one_is_passed_over(tmp_path, monkeypatch, directory):
    (tmp_path / directory).mkdir(parents=True)
    (tmp_path / directory / "python3").symlink_to(sys.executable)
    (tmp_path / directory / "python3.99").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / directory / "python3.99").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path / "pyenv"))
    [found] = matrix.find_pythons()
    assert found.path == os.path.realpath(sys.executable)
    assert found.version == sys.version_info[:3]


@pytest.mark.parametrize(("pytest_status", "verdict"), [(0, "passed"), (1, "FAILED")])
def test_it_says_which_rows_ran_and_fails_with_them(
    tmp_path, monkeypatch, capsys, pytest_status, verdict
):
    fake = tmp_path / "python"
    fake.write_text(f'#!/bin/sh\n[ "$1" = -c ] && echo Python 3.13.0 || exit {pytest_status}\n')
    fake.chmod(0o755)
    monkeypatch.setattr(matrix, "find_pythons", lambda: {Python("python3", (3, 13, 0), False)})
    monkeypatch.setattr(matrix, "prepare", lambda row: fake)
    assert matrix.main([]) == pytest_status
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "oldest  not run  no Python 3.8 on PATH or under pyenv",
        f"newest  {verdict}   Python 3.13.0",
        "nogil   not run  no free-threaded Python on PATH or under pyenv",
    ]


def test_it_fails_if_nothing_ran(monkeypatch):
    monkeypatch.setattr(matrix, "find_pythons", set)
    assert matrix.main([]) == 1
