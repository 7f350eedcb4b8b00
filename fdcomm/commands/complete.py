"""`complete`: one completion, streamed to the terminal."""

from __future__ import annotations

import sys
from argparse import Namespace

from .ends import make_backend, make_clients
from .flags import given


def run(args: Namespace) -> None:
    with make_backend(args, make_clients(args)) as backend:
        fields = given(args, "model", "max_tokens", "temperature", "seed")
        outputs = backend.generate(args.prompt, **fields)
        has_printed = False
        try:
            for output in outputs:
                sys.stdout.buffer.write(output.text.encode(sys.stdout.encoding, "replace"))
                sys.stdout.buffer.flush()
                has_printed = True
        finally:
            if has_printed:  # also before an error, which gets a line of its own
                print(flush=True)
