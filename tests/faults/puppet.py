"""An engine that misbehaves on request. Left alone, it counts as `tests.engines.count` does.

A request's `trick` option says what goes wrong at its third token, and `pad` makes each token longer.
"""

import ctypes
import os
import time

import fdcomm
from fdcomm.transport.clock import PatientClock


class Puppet(fdcomm.Engine):
    def __init__(self, directory):
        self.directory = directory
        if os.path.exists(f"{directory}/broken"):
            raise OSError("the weights are gone")
        self.journal = open(f"{directory}/journal", "a", buffering=1)  # noqa: SIM115
        self.running = {}
        self.note("loading", os.getpid())
        while os.path.exists(f"{directory}/slow"):
            time.sleep(0.01)

    def note(self, event, subject):
        self.journal.write(f"{event} {subject}\n")

    def add(self, request):
        if request.options.get("trick") == "raise in add":
            raise RuntimeError(f"can't add {request.prompt}")
        self.note("added", request.prompt)
        self.running[request.id] = [request, 0]

    def remove(self, request_id):
        request, _ = self.running.pop(request_id)
        self.note("removed", request.prompt)
        if request.options.get("trick") == "raise in remove":
            raise RuntimeError(f"can't remove {request.prompt}")

    def step(self):
        outputs = []
        for place in self.running.values():
            request, number = place
            place[1] += 1
            output = fdcomm.Output(
                request.id, f"{request.prompt}{number} " + "." * request.options.get("pad", 0)
            )
            if number == 2 and "trick" in request.options:
                self.play(request.options["trick"], output)
            outputs.append(output)
        return outputs

    def play(self, trick, output):
        if trick == "raise in step":
            raise RuntimeError(f"can't go on from {output.text}")
        elif trick == "bad extra":
            output.extra = {"a set": {1}}
        elif trick == "bad text":
            output.text = 7
        elif trick == "bad number":
            output.extra = float("nan")
        elif trick in ("block", "block holding the GIL"):
            # Opening a FIFO waits for a writer. A call through PyDLL keeps the GIL, and one through CDLL doesn't.
            libc = ctypes.CDLL(None) if trick == "block" else ctypes.PyDLL(None)
            self.note("blocked", os.getpid())
            while (gate := libc.open(f"{self.directory}/gate".encode(), os.O_RDONLY)) < 0:
                pass  # a signal came
            os.close(gate)
        elif trick == "break the I/O thread":
            PatientClock.tick = None
        elif trick == "fork":
            if (pid := os.fork()) == 0:
                time.sleep(60)
                os._exit(0)
            self.note("forked", pid)
