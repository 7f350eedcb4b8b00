import sys

from ..support import ROOT

sys.path.append(str(ROOT / "docs" / "course"))  # as when its scripts are run
