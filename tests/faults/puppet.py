"""An engine that misbehaves on request. Left alone, it counts as `tests.engines.count` does.

It writes what happens to a journal. A request's options steer it:

    trick   what goes wrong, in most cases at the third token
    pad     how many dots to add to each token
    label   stands for a long prompt, in tokens and in the journal, which also gets its digest
"""

import ctypes
import os
import time
import zlib

import fdcomm
from fdcomm.transport.clock import PatientClock


def digest(prompt):
    """Of a text, or of a list of token ids."""
    return str(zlib.crc32(str(prompt).encode()))


def name_of(request):
    return request.options.get("label", request.prompt)


class Puppet(fdcomm.Engine):
    capabilities = ("trick", "pad", "label", "token_ids")

    def __init__(self, directory):
        self.directory = directory
        if os.path.exists(f"{directory}/broken"):
            raise OSError("the weights are gone")
        self.journal = open(f"{directory}/journal", "a", buffering=1)  # noqa: SIM115
        self.requests = {}
        self.tokens_made = {}
        self.note("loading", os.getpid())
        while os.path.exists(f"{directory}/slow"):
            time.sleep(0.01)

    def note(self, event, subject):
        self.journal.write(f"{event} {subject}\n")

    def add(self, request):
        if request.options.get("trick") == "raise in add":
            raise RuntimeError(f"can't add {request.prompt}")
        if "label" in request.options:
            self.note("digest", digest(request.prompt_token_ids or request.prompt))
        self.note("added", name_of(request))
        self.requests[request.id] = request
        self.tokens_made[request.id] = 0

    def remove(self, request_id):
        request = self.requests.pop(request_id)
        del self.tokens_made[request_id]
        self.note("removed", name_of(request))
        if request.options.get("trick") == "raise in remove":
            raise RuntimeError(f"can't remove {request.prompt}")

    def step(self):
        outputs = []
        for request in self.requests.values():
            number = self.tokens_made[request.id]
            self.tokens_made[request.id] += 1
            padding = "." * request.options.get("pad", 0)
            output = fdcomm.Output(request.id, f"{name_of(request)}{number} {padding}")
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
        elif trick == "block":
            self.wait_at_the_gate(ctypes.CDLL(None))
        elif trick == "block holding the GIL":
            self.wait_at_the_gate(ctypes.PyDLL(None))  # a call through this keeps the GIL
        elif trick == "break the I/O thread":
            PatientClock.tick = None
        elif trick == "fork":
            self.fork_a_helper()

    def wait_at_the_gate(self, libc):
        """The gate is a FIFO, so opening it waits for a writer."""
        self.note("blocked", os.getpid())
        gate = -1
        while gate < 0:  # a signal makes the call fail
            gate = libc.open(f"{self.directory}/gate".encode(), os.O_RDONLY)
        os.close(gate)

    def fork_a_helper(self):
        pid = os.fork()
        if pid == 0:
            time.sleep(60)
            os._exit(0)
        self.note("forked", pid)
