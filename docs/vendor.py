"""Copy fdcomm into another codebase: python docs/vendor.py DEST [PART ...]

The copy records a checksum of each file, and only a copy that still matches is ever replaced.
"""

import hashlib
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "fdcomm"
RECORD = "VENDORED.json"

# Each part, and the others that it imports.
PARTS = {
    "transport": [],
    "engine": ["transport"],
    "web": ["transport"],
    "splitwise": ["transport", "engine"],
    "compat": ["transport", "engine"],
}
# These need both engine and web.
COMMANDS = {"__main__.py", "cli.py", "commands"}


class Refusal(Exception):
    pass


def choose(names):
    for name in names:
        if name not in PARTS:
            raise Refusal(f"there is no part {name!r}: choose from {', '.join(PARTS)}")
    wanted = {part for name in names or PARTS for part in (name, *PARTS[name])}
    return [part for part in PARTS if part in wanted]


def files_in(directory):
    """Maps each file's name within the directory to its path."""
    paths = (
        path for path in sorted(directory.rglob("*")) if path.is_symlink() or not path.is_dir()
    )
    names = {path.relative_to(directory).as_posix(): path for path in paths}
    return {name: path for name, path in names.items() if "__pycache__" not in name.split("/")}


def sources(parts):
    left_out = (PARTS.keys() - parts) | (set() if {"engine", "web"} <= set(parts) else COMMANDS)
    files = {
        name: path for name, path in files_in(PACKAGE).items() if path.suffix in (".py", ".typed")
    }
    kept = {name: path for name, path in files.items() if name.split("/")[0] not in left_out}
    return {**kept, "LICENSE": ROOT / "LICENSE"}


def checksum(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def check_replaceable(dest):
    if PACKAGE in (dest, *dest.parents):
        raise Refusal(f"{dest} is in fdcomm's own source")
    if not dest.exists() or (dest.is_dir() and not any(dest.iterdir())):
        return
    try:
        recorded = dict(json.loads((dest / RECORD).read_bytes())["fdcomm_files"])
    except (OSError, ValueError, LookupError, TypeError):
        raise Refusal(
            f"{dest} exists and is not a vendored copy: name the new package, as in {dest}/fdcomm"
        ) from None
    for name, path in files_in(dest).items():
        if name != RECORD and (path.is_symlink() or recorded.get(name) != checksum(path)):
            raise Refusal(
                f"{path} was changed or added since the copy was made: save it, delete it, and try again"
            )


def vendor(dest, parts):
    check_replaceable(dest)
    version = re.search(
        r'^__version__ = "(.+)"', (PACKAGE / "__init__.py").read_text("utf-8"), re.M
    )[1]
    dest.parent.mkdir(parents=True, exist_ok=True)
    # Build it aside, so that a failure leaves the old copy whole.
    with tempfile.TemporaryDirectory(prefix=".vendor-", dir=dest.parent) as scratch:
        draft = Path(scratch, "new")
        for name, source in sources(parts).items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, draft / name)
        checksums = {name: checksum(path) for name, path in files_in(draft).items()}
        record = {"version": version, "parts": parts, "fdcomm_files": checksums}
        (draft / RECORD).write_text(json.dumps(record, indent=1) + "\n")
        if dest.exists():
            dest.rename(Path(scratch, "old"))
        draft.rename(dest)
    print(f"fdcomm {version} is in {dest}: {', '.join(parts)}. It needs pyzmq 18.1 or later.")


def main(arguments):
    try:
        if not arguments or not arguments[0] or arguments[0].startswith("-"):
            raise Refusal("usage: python docs/vendor.py DEST [PART ...]")
        vendor(
            Path(arguments[0]).expanduser().resolve(),
            choose(" ".join(arguments[1:]).replace(",", " ").split()),
        )
    except (Refusal, OSError) as error:
        sys.exit(f"vendor: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
