"""Where the docs are, and how to run their scripts as a user would."""

from ..support import IMPORTABLE, ROOT, python, run

__all__ = ["DOCS", "EXAMPLES", "IMPORTABLE", "python", "run"]

DOCS = ROOT / "docs"
EXAMPLES = DOCS / "examples"
