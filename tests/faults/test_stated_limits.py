"""docs/guarantees.md states every limit, with the value that the code has."""

import re
from dataclasses import fields

from fdcomm import limits

from ..support import ROOT

UNITS = {"": 1, "s": 1, "KiB": limits.KIB, "MiB": limits.MIB}


def test_the_tables_of_limits_match_the_code():
    section = (
        (ROOT / "docs/guarantees.md")
        .read_text("utf-8")
        .partition("\n## Limits\n")[2]
        .partition("\n## ")[0]
    )
    rows = re.findall(r"^\| `(\w+)` \| ([\d,.]+) ?(\w*) \|", section, re.MULTILINE)
    stated = {name: float(number.replace(",", "")) * UNITS[unit] for name, number, unit in rows}
    defaults = {limit.name: limit.default for limit in fields(limits.Limits)}
    fixed = {
        name: value
        for name, value in vars(limits).items()
        if name.isupper() and name not in ("KIB", "MIB")
    }
    assert stated == {**defaults, **fixed}
