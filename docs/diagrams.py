"""Run each lesson, and redraw its diagram in tutorial.md from the trace that it prints."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

DOCS = Path(__file__).resolve().parent
DIAGRAM = re.compile(r"<!-- drawn by diagrams.py from (\S+) -->\n```mermaid\n(.*?)```", re.S)
ARROW = re.compile(r"^ +(\w+) -> (\w+) +(\w+) *(.*)$", re.M)
NOTE_COLUMNS = 30  # what fits between two parties: Mermaid doesn't widen a note for its text


def mermaid(output):
    """A lesson's trace lines become arrows, and its narration becomes notes."""
    names = set()
    for sender, receiver, _, _ in ARROW.findall(output):
        names.update([sender, receiver])
    parties = sorted(names, key=_place)

    lines = [f"participant {party}" for party in parties]
    for line in output.splitlines():
        arrow = ARROW.fullmatch(line)
        if arrow:
            lines.append(_arrow(*arrow.groups()))
        elif line.startswith("* "):
            lines.append(_note(line[2:], parties))
    return "sequenceDiagram\n" + "".join(f"    {line}\n" for line in lines)


def _place(party):
    """Clients on the left, then engines in the order that a request meets them."""
    return not party.startswith("client"), party == "decode", party


def _arrow(sender, receiver, kind, details):
    head = "-->>" if kind in ("sync", "status") else "->>"
    return f"{sender}{head}{receiver}: {kind} {_escape(details)}".rstrip()


def _note(text, parties):
    lines = textwrap.wrap(text, NOTE_COLUMNS * (len(parties) - 1), break_on_hyphens=False)
    return f"Note over {parties[0]},{parties[-1]}: {_escape('<br>'.join(lines))}"


def _escape(text):
    """To Mermaid a semicolon ends a line, and # begins an entity."""
    return text.replace(";", ",").replace("#", "#35;")


def redraw(diagram):
    lesson = diagram[1]
    output = subprocess.check_output([sys.executable, DOCS / lesson], text=True)
    return f"<!-- drawn by diagrams.py from {lesson} -->\n```mermaid\n{mermaid(output)}```"


if __name__ == "__main__":
    tutorial = DOCS / "tutorial.md"
    tutorial.write_text(DIAGRAM.sub(redraw, tutorial.read_text("utf-8")), "utf-8")
