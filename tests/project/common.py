"""Where the docs are, and how to run their scripts as a user would."""

import os
from unittest import mock

from ..support import IMPORTABLE, ROOT, python, run

__all__ = ["DOCS", "EXAMPLES", "IMPORTABLE", "commit_all", "python", "run"]

DOCS = ROOT / "docs"
EXAMPLES = DOCS / "examples"


def commit_all(directory):
    """Make the directory a git repository with one commit, and return that commit."""
    git = ["git"]
    for setting in ("user.name=test", "user.email=test@example.com", "commit.gpgsign=false"):
        git += ["-c", setting]
    with mock.patch.dict(os.environ):
        for name in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"):  # set if a hook runs the tests
            os.environ.pop(name, None)
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
            run(*git, *arguments, cwd=directory)
        return run(*git, "rev-parse", "HEAD", cwd=directory).stdout.strip()
