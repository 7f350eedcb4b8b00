"""The released tree, what was recorded from it, and what it means to still hold that."""

import json
import subprocess
from pathlib import Path

RELEASE = "0eb8d15"
HERE = Path(__file__).resolve().parent
RECORDED = HERE / "recorded"


def export_release(directory):
    """Write the released tree into an empty directory. This needs the repository's history."""
    archive = subprocess.run(
        ["git", "archive", RELEASE], cwd=HERE.parent.parent, stdout=subprocess.PIPE, check=True
    )
    subprocess.run(["tar", "-x", "-C", str(directory)], input=archive.stdout, check=True)


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def as_json(value):
    """The value as it would be after recording."""
    return json.loads(json.dumps(value))


def differences(old, new, where=""):
    """How `new` fails to hold `old`. An object may gain keys; all else must be equal."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = []
        for key in old:
            if key in new:
                found += differences(old[key], new[key], f"{where}.{key}")
            else:
                found.append(f"{where}.{key} is gone")
        return found
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        found = []
        for index, item in enumerate(old):
            found += differences(item, new[index], f"{where}[{index}]")
        return found
    if old == new and isinstance(old, bool) == isinstance(new, bool):
        return []
    return [f"{where} was {old!r}, and is {new!r}"]
