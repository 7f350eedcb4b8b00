"""Copy fdcomm into another codebase: python docs/vendor.py DEST [PART ...]

The copy records its parts, which an upgrade keeps, and a checksum of each file. Only a copy that
still matches is ever replaced.
"""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "fdcomm"
RECORD = "VENDORED.json"

# Each part is a directory of the package. This lists all the other parts that it needs.
PARTS = {
    "transport": [],
    "engine": ["transport"],
    "web": ["transport"],
    "failover": ["transport"],
    "responses": ["transport", "web"],
    "splitwise": ["transport", "engine", "failover"],
    "compat": ["transport", "engine"],
    "commands": ["transport", "engine", "web"],
}
GROUPS = {"core": ["transport", "engine", "web"], "all": list(PARTS)}
ENTRY_POINTS = {"__main__.py", "cli.py"}  # these belong to the commands


class Refusal(Exception):
    pass


def choose(names):
    """The parts to copy: those named, and those that they need."""
    wanted = set()
    for name in names:
        if name in GROUPS:
            wanted.update(GROUPS[name])
        elif name in PARTS:
            wanted.update([name, *PARTS[name]])
        else:
            choices = ", ".join([*GROUPS, *PARTS])
            raise Refusal(f"there is no part {name!r}: choose from {choices}")
    return [part for part in PARTS if part in wanted]


def files_in(directory):
    """Maps each file's name within the directory to its path. A symbolic link counts as a file."""
    files = {}
    for path in sorted(directory.rglob("*")):
        name = path.relative_to(directory)
        is_file = path.is_symlink() or not path.is_dir()
        if is_file and "__pycache__" not in name.parts:
            files[name.as_posix()] = path
    return files


def sources(parts):
    """Maps each name in the copy to the file that it comes from."""
    left_out = PARTS.keys() - parts
    if "commands" in left_out:
        left_out |= ENTRY_POINTS
    files = {"LICENSE": ROOT / "LICENSE", "CHANGELOG.md": ROOT / "docs" / "changelog.md"}
    for name, path in files_in(PACKAGE).items():
        top = name.split("/")[0]
        if top not in left_out and path.suffix in (".py", ".typed"):
            files[name] = path
    return files


def checksum(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def version():
    source = (PACKAGE / "__init__.py").read_text("utf-8")
    return re.search(r'^__version__ = "(.+)"', source, re.MULTILINE)[1]


def commit():
    """The checkout's commit, with "-dirty" if it has changes. None if git can't tell."""
    if not shutil.which("git"):
        return None
    # Without --git-dir, a tree unpacked in the host's repository would get the host's commit.
    git = ["git", f"--git-dir={ROOT / '.git'}"]
    describe = ["describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    result = subprocess.run([*git, *describe], cwd=ROOT, capture_output=True, text=True)
    return result.stdout.strip() or None


def earlier_parts(dest):
    """The parts of the copy at `dest`, or None if nothing is there. Refuses anything else."""
    if dest == PACKAGE or PACKAGE in dest.parents:
        raise Refusal(f"{dest} is in fdcomm's own source")
    is_empty = dest.is_dir() and not any(dest.iterdir())
    if is_empty or not dest.exists():
        return None
    try:
        record = json.loads((dest / RECORD).read_bytes())
        checksums = dict(record["fdcomm_files"])
        parts = list(record["parts"])
    except (OSError, ValueError, LookupError, TypeError):
        advice = f"name the new package, as in {dest}/fdcomm"
        raise Refusal(f"{dest} exists and is not a vendored copy: {advice}") from None
    for name, path in files_in(dest).items():
        if name == RECORD:
            continue
        if path.is_symlink() or checksums.get(name) != checksum(path):
            advice = "save it, delete it, and try again"
            raise Refusal(f"{path} was changed or added since the copy was made: {advice}")
    return parts


def build(directory, parts):
    checksums = {}
    for name, source in sources(parts).items():
        copy = directory / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
        checksums[name] = checksum(copy)
    record = {"version": version(), "commit": commit(), "parts": parts, "fdcomm_files": checksums}
    (directory / RECORD).write_text(json.dumps(record, indent=1) + "\n")


def vendor(dest, names):
    recorded = earlier_parts(dest)
    parts = choose(names or recorded or ["all"])
    dest.parent.mkdir(parents=True, exist_ok=True)
    # Build it aside, so that a failure leaves the old copy whole.
    with tempfile.TemporaryDirectory(prefix=".vendor-", dir=dest.parent) as scratch:
        draft = Path(scratch, "new")
        build(draft, parts)
        if dest.exists():
            dest.rename(Path(scratch, "old"))
        draft.rename(dest)
    print(f"fdcomm {version()} is in {dest}: {', '.join(parts)}. It needs pyzmq 18.1 or later.")


def main(arguments):
    try:
        if not arguments or not arguments[0] or arguments[0].startswith("-"):
            raise Refusal("usage: python docs/vendor.py DEST [PART ...]")
        dest = Path(arguments[0]).expanduser().resolve()
        names = " ".join(arguments[1:]).replace(",", " ").split()
        vendor(dest, names)
    except (Refusal, OSError) as error:
        sys.exit(f"vendor: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
