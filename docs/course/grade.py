"""Check one stage of your minifd. The exit status is 0 if it passes, and 1 if it doesn't."""

import argparse
import importlib
import os
import re
import sys
import tempfile
import threading
import traceback
import types
from pathlib import Path

import start
from grader.checking import Failure

PAGES = {
    1: "1-sockets.md",
    2: "2-threads.md",
    3: "3-modes.md",
    4: "4-late-client.md",
    5: "5-slow-reader.md",
    6: "6-loss.md",
    7: "7-death.md",
    8: "8-http.md",
}


def checks_of(stage):
    module = importlib.import_module(f"grader.stage_{stage}")
    return [value for value in vars(module).values() if hasattr(value, "section")]


def load(code):
    """Return the student's file as a new module, so that no check sees what another changed."""
    module = types.ModuleType("minifd")
    module.__file__ = code.co_filename
    sys.modules["minifd"] = module  # dataclasses look their module up
    exec(code, vars(module))
    module.STEP_SECONDS = 0
    return module


def own_lines(frames, code):
    """Return the innermost lines of a stack that are in the student's file."""
    own = [frame for frame in frames if frame.filename == code.co_filename]
    return [f"line {frame.lineno}, in {frame.name}: {frame.line}" for frame in own[-3:]]


def run(check, code):
    """Return None, or a Failure and the lines that led to it. A thread lets a hang be reported."""
    outcomes = []

    def attempt():
        try:
            check(load(code))
            outcomes.append(None)
        except BaseException as error:
            frames = traceback.extract_tb(error.__traceback__)
            outcomes.append((as_failure(error), own_lines(frames, code)))

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(check.seconds)
    frame = sys._current_frames().get(thread.ident)
    if outcomes:
        return outcomes[0]
    hang = Failure("the call returns", f"it is still running after {check.seconds} s")
    return hang, own_lines(traceback.extract_stack(frame), code)


def as_failure(error):
    if isinstance(error, Failure):
        return error
    if isinstance(error, NotImplementedError):
        return Failure("a function that you have written", f"{error}, is not written yet")
    return Failure("no exception", f"{type(error).__name__}: {error}")


def place_to_read(stage, check, failure):
    unwritten = re.search(r"of stage (\d), is not written", failure.happened)
    if unwritten and int(unwritten[1]) != stage:
        return PAGES[int(unwritten[1])]
    return f"{PAGES[stage]}#{check.section}"


def grade(stage, path):
    """Print the stage's checks up to the first that fails. Return whether all passed."""
    try:
        code = compile(path.read_bytes(), str(path), "exec")
    except (OSError, SyntaxError, ValueError) as error:
        print(f"Can't load {path}: {error}")
        return False
    for check in checks_of(stage):
        outcome = run(check, code)
        print(f"{'ok  ' if outcome is None else 'FAIL'}  {check.__doc__}", flush=True)
        if outcome is not None:
            failure, lines = outcome
            print(f"\n  expected: {failure.expected}")
            print(f"  happened: {failure.happened}")
            for line in lines:
                print(f"        at: {line}")
            print(f"      read: docs/course/{place_to_read(stage, check, failure)}")
            return False
    following = f"docs/course/{PAGES[stage + 1]}" if stage + 1 in PAGES else "docs/tutorial.md"
    print(f"\nStage {stage} passes. Next: {following}")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", type=int, choices=PAGES)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--file", type=Path, help=f"by default {start.STUDENTS_COPY.name}")
    which.add_argument("--solution", action="store_true", help="check minifd.py itself")
    args = parser.parse_args()
    path = start.SOLUTION if args.solution else args.file or start.STUDENTS_COPY
    if args.file or path.exists():
        print(f"Stage {args.stage} of {os.path.relpath(path)}\n")
        return grade(args.stage, path)
    print(f"Stage {args.stage} of the untouched starter. `make course` gives you a copy to edit.\n")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "starter.py")
        path.write_text(start.starter(), "utf-8")
        return grade(args.stage, path)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
