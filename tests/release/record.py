"""`python -m tests.release.record [TREE]` writes `recorded/` again, from the released tree.

Without TREE, it takes the release from the repository's history.
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

from .common import RECORDED, export_release

# Released programs import these, though the API page doesn't list them.
OTHER_PATHS = [
    "fdcomm:__version__",
    "fdcomm.cli:main",
    "fdcomm.web.errors:Refused",
    "fdcomm.messages:Logprob",
    "fdcomm.messages:Prompt",
    "fdcomm.messages:is_integer",
    "fdcomm.messages:require",
]
SPECIAL_METHODS = {"__enter__", "__exit__", "__iter__", "__next__"}
# The other members of these classes share their names with documented ones by chance.
ONLY_THESE = {"Prefill": {"close"}, "Decode": {"close"}, "Array": {"tolist"}}


def save(name, entries):
    """One entry on a line, so that a change is easy to read."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    (RECORDED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_names(tree):
    import fdcomm.compat
    import fdcomm.splitwise

    from .surface import describe, find

    documented = set(re.findall(r"`(\w+)", (tree / "docs" / "api.md").read_text()))
    paths = list(OTHER_PATHS)
    for module in (fdcomm, fdcomm.splitwise, fdcomm.compat):
        for name in sorted({*getattr(module, "__all__", ()), *module._LAZY}):
            path = f"{module.__name__}:{name}"
            members = ONLY_THESE.get(name, documented) | SPECIAL_METHODS
            paths.append(path)
            paths += [f"{path}.{member}" for member in sorted(members) if owns(find(path), member)]
    save("names", {path: describe(path) for path in paths})
    save("limits", vars(fdcomm.Client("ipc:///tmp/unused").limits))


def owns(kind, member):
    """Whether the class has this member from fdcomm, and not from the standard library."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("fdcomm")]
    return any(member in vars(base) for base in ours)


def record_flags():
    from .surface import COMMANDS, flags_of

    flags = {}
    for command in COMMANDS:
        for flag, described in flags_of(command).items():
            del described["help"]
            flags[f"{command} {flag}"] = described
    save("flags", flags)


def record_http(directory):
    from .calls import endpoint, make_calls, node_metrics, scrape

    with endpoint(f"ipc://{directory}/http") as http:
        save("replies", make_calls(http))
        save("metrics", scrape(http))
    save("node_metrics", node_metrics(f"ipc://{directory}/node"))


def record_frames(directory):
    import fdcomm
    from fdcomm.transport import wire

    from ..support import MODES
    from .exchanges import EXCHANGES, answering

    frames = []
    decode = wire.decode

    def overhear(frame, types):
        frames.append(frame.decode())
        return decode(frame, types)

    entries = {}
    for mode in MODES:
        address = f"ipc://{directory}/{mode}"
        # With so long an interval, the only syncs are those that an exchange needs.
        client = fdcomm.Client(address, mode, connections=1, sync_interval=60)
        with answering(address, mode), mock.patch.object(wire, "decode", overhear), client:
            client.check()
            entries[f"{mode} start"] = {"frames": list(frames)}
            for exchange in EXCHANGES:
                frames.clear()
                result = exchange(client)
                entries[f"{mode} {exchange.__name__}"] = {
                    "result": result,
                    "frames": list(frames),
                }
            entries[f"{mode} payload"] = {"keys": sorted(client.control("get_payload"))}
        frames.clear()
    save("frames", entries)


def main(tree):
    sys.path.insert(0, str(tree))
    import fdcomm

    assert Path(fdcomm.__file__).parent == tree / "fdcomm", "today's package was imported first"
    RECORDED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        record_names(tree)
        record_flags()
        record_http(directory)
        record_frames(directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as exported:
        if len(sys.argv) == 1:
            export_release(exported)
        main(Path(sys.argv[1] if sys.argv[1:] else exported).resolve())
