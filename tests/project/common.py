"""Running scripts the way that a user would."""

import os
import subprocess
import sys

from ..support import PATIENCE, ROOT

DOCS = ROOT / "docs"
EXAMPLES = DOCS / "examples"
IMPORTABLE = {"PYTHONPATH": str(ROOT)}  # the matrix's environments don't install the package


def run(*command, cwd=ROOT, env=IMPORTABLE, status=0, timeout=2 * PATIENCE):
    """Run to the end, check the exit status, and return the result."""
    words, env = list(map(str, command)), {**os.environ, **env}
    result = subprocess.run(
        words, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout
    )
    assert result.returncode == status, (
        f"{words} exited with {result.returncode}:\n{result.stdout}\n{result.stderr}"
    )
    return result


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)
