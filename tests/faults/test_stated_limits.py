"""docs/guarantees.md states every limit, with the value that the code has."""

import re
from dataclasses import fields

from fdcomm import limits

from ..support import ROOT

UNITS = {"": 1, "s": 1, "KiB": limits.KIB, "MiB": limits.MIB}


def test_the_tables_of_limits_match_the_code():
    page = (ROOT / "docs/guarantees.md").read_text("utf-8")
    section = page.partition("\n## Limits\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| ([\d,.]+) ?(\w*) \|", section, re.MULTILINE)
    stated = {name: float(number.replace(",", "")) * UNITS[unit] for name, number, unit in rows}
    actual = {limit.name: limit.default for limit in fields(limits.Limits)}
    for name, value in vars(limits).items():
        if name.isupper() and name not in ("KIB", "MIB"):
            actual[name] = value
    assert stated == actual
