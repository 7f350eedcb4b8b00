"""Every contender that runs fdcomm's code imports this, so each checks which fdcomm it has."""

from importlib.util import find_spec
from pathlib import Path

_found = Path(find_spec("fdcomm").origin).resolve().parent
_wanted = Path(__file__).resolve().parents[2] / "fdcomm"
if _found != _wanted:
    raise ImportError(f"the benchmark must measure {_wanted}, but Python finds {_found}")
