"""`make test-matrix`: the tests on the oldest Python, the newest, and a free-threaded one.

Arguments go to pytest. Each environment has only pytest and pyzmq, so tests that need more are
skipped.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ["pytest", "pytest-timeout", "pytest-xdist"]

# Valid in Python 2 as well, which a search of PATH may turn up.
PROBE = """
import json, os, sys, sysconfig
free = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
print(json.dumps([os.path.realpath(sys.executable), sys.version_info[:3], free]))
"""
VERSIONS = """
import platform, sys, zmq
gil = "" if getattr(sys, "_is_gil_enabled", lambda: True)() else ", GIL off"
print(f"Python {platform.python_version()}, pyzmq {zmq.__version__}{gil}")
"""


class Python(NamedTuple):
    path: str
    version: tuple
    free_threaded: bool


class Row(NamedTuple):
    name: str
    wanted: str
    pyzmq: str
    python: "Python | None"


def candidates():
    """The files on PATH and under pyenv that are named like a Python 3."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    directories = [Path(name) for name in os.get_exec_path()]
    directories += pyenv.glob("versions/*/bin")
    paths = set()
    for directory in directories:
        if directory == pyenv / "shims":  # they are slow, and only lead to its versions
            continue
        for path in directory.glob("python3*"):
            if re.fullmatch(r"python3(\.\d+)?t?", path.name):
                paths.add(os.path.realpath(path))
    return paths


def find_pythons():
    pythons = set()
    for path in candidates():
        try:
            probe = subprocess.run([path, "-c", PROBE], capture_output=True, timeout=60, check=True)
            executable, version, free_threaded = json.loads(probe.stdout)
        except (OSError, ValueError, subprocess.SubprocessError):
            continue
        pythons.add(Python(executable, tuple(version), free_threaded))
    return pythons


def newest(pythons):
    return max(pythons, key=lambda python: (python.version, python.path), default=None)


def choose(pythons):
    supported = [python for python in pythons if python.version >= (3, 8)]
    oldest = [python for python in supported if python.version < (3, 9)]
    ordinary = [python for python in supported if not python.free_threaded]
    free_threaded = [python for python in supported if python.free_threaded]
    return [
        Row("oldest", "Python 3.8", "pyzmq==18.1.*", newest(oldest)),
        Row("newest", "Python 3.8 or later", "pyzmq", newest(ordinary)),
        Row("nogil", "free-threaded Python", "pyzmq", newest(free_threaded)),
    ]


def prepare(row):
    """The Python of the row's environment, which is made again if the interpreter has changed."""
    home = ROOT / f".venv-{row.name}"
    python = home / "bin" / "python"
    stamp = home / ".ready"
    recipe = repr([row, TOOLS])
    if python.exists() and stamp.exists() and stamp.read_text() == recipe:
        return python
    shutil.rmtree(home, ignore_errors=True)
    subprocess.run([row.python.path, "-m", "venv", home], check=True)
    options = ["--quiet", "--disable-pip-version-check", "--prefer-binary"]
    subprocess.run([python, "-m", "pip", "install", *options, row.pyzmq, *TOOLS], check=True)
    stamp.write_text(recipe)
    return python


def run(row, arguments):
    """Returns the verdict, and what it is a verdict on."""
    if row.python is None:
        return "not run", f"no {row.wanted} on PATH or under pyenv"
    print(f"== {row.name}: {row.python.path}", flush=True)
    # Without this, importing an extension that isn't marked as safe turns the GIL back on.
    env = {**os.environ, "PYTHON_GIL": "0"} if row.python.free_threaded else None
    try:
        python = prepare(row)
        versions = subprocess.check_output([python, "-c", VERSIONS], env=env, text=True)
    except subprocess.CalledProcessError:
        return "FAILED", f"couldn't set up {row.pyzmq} for {row.python.path}"
    tests = subprocess.run(
        [python, "-m", "pytest", "-q", "-n", "4", "--dist", "worksteal", *arguments],
        cwd=ROOT,
        env=env,
    )
    verdict = "FAILED" if tests.returncode else "passed"
    return verdict, versions.strip()


def main(arguments):
    results = {row.name: run(row, arguments) for row in choose(find_pythons())}
    for name, (verdict, what) in results.items():
        print(f"{name:8}{verdict:9}{what}")
    verdicts = {verdict for verdict, _ in results.values()}
    return 0 if "passed" in verdicts and "FAILED" not in verdicts else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
