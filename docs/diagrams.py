"""Run each lesson, and redraw its diagram in tutorial.md from the trace that it prints: python docs/diagrams.py"""

import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parent
DIAGRAM = re.compile(r"<!-- drawn by diagrams.py from (\S+) -->\n```mermaid\n(.*?)```", re.S)


def mermaid(output):
    """A lesson's trace lines become arrows, and its narration becomes notes."""
    arrows = re.findall(r"^ +(\w+) -> (\w+) ", output, re.M)
    parties = sorted({party for arrow in arrows for party in arrow}, key=_place)
    lines = [f"participant {party}" for party in parties]
    for line in output.splitlines():
        if line.startswith("* "):
            lines.append(f"Note over {parties[0]},{parties[-1]}: {_escape(line[2:])}")
        elif arrow := re.fullmatch(r" +(\w+) -> (\w+) +(\w+) *(.*)", line):
            head = "-->>" if arrow[3] in ("sync", "status") else "->>"
            lines.append(f"{arrow[1]}{head}{arrow[2]}: {arrow[3]} {_escape(arrow[4])}".rstrip())
    return "sequenceDiagram\n" + "".join(f"    {line}\n" for line in lines)


def _place(party):
    """Clients on the left, then engines in the order that a request meets them."""
    return not party.startswith("client"), party == "decode", party


def _escape(text):
    """To Mermaid a semicolon ends a line, and # begins an entity."""
    return text.replace(";", ",").replace("#", "#35;")


def redraw(found):
    lesson = subprocess.run(
        [sys.executable, DOCS / found[1]], stdout=subprocess.PIPE, text=True, check=True
    )
    return f"<!-- drawn by diagrams.py from {found[1]} -->\n```mermaid\n{mermaid(lesson.stdout)}```"


if __name__ == "__main__":
    tutorial = DOCS / "tutorial.md"
    tutorial.write_text(DIAGRAM.sub(redraw, tutorial.read_text("utf-8")), "utf-8")
