"""What the layer costs beside a real model: the transformers example, served and called directly.

Both run in the environment of `make test-real`.
"""

import runpy
import time
from concurrent.futures import ThreadPoolExecutor

from fdcomm import Request

from ..support import ROOT, Http
from .http_trials import fdcomm, serving
from .processes import Contender
from .work import Failed

PYTHON = ROOT / ".venv-real/bin/python"
EXAMPLE = "docs/examples/transformers_engine.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Once upon a time"


def served(streams, tokens):
    def count_tokens(_):
        chunks = http.stream(prompt=PROMPT, max_tokens=tokens, temperature=0, ignore_eos=True)
        if chunks[-1] != "[DONE]":
            raise Failed(f"a stream ended with {chunks[-1]}")
        return len(chunks) - 1

    engine = f"{EXAMPLE}:TransformersEngine"
    command = fdcomm("--engine-arg", f"model={MODEL}", engine=engine, python=str(PYTHON))
    with serving(command) as endpoint, ThreadPoolExecutor(streams) as threads:
        http = Http(endpoint.port)
        start = time.perf_counter()
        counts = list(threads.map(count_tokens, range(streams)))
        return _rate(counts, streams, tokens, time.perf_counter() - start)


def direct(streams, tokens):
    with Contender.calling(_step_by_hand, str(PYTHON), streams=streams, tokens=tokens) as process:
        return process.result()


def _step_by_hand(streams, tokens):
    engine = runpy.run_path(EXAMPLE)["TransformersEngine"](MODEL)

    def generate(steps):
        options = {"ignore_eos": True}
        requests = [Request(prompt=PROMPT, temperature=0, options=options) for _ in range(streams)]
        counts = {request.id: 0 for request in requests}
        for request in requests:
            engine.add(request)
        while min(counts.values()) < steps:
            for output in engine.step():
                counts[output.request_id] += 1
        for request in requests:
            engine.remove(request.id)
        return list(counts.values())

    generate(4)  # warm up
    start = time.perf_counter()
    counts = generate(tokens)
    return _rate(counts, streams, tokens, time.perf_counter() - start)


def _rate(counts, streams, tokens, seconds):
    if len(counts) != streams or min(counts) < tokens:
        raise Failed(f"the streams had {counts} tokens, not {tokens} each")
    return {"tokens_per_s": sum(counts) / seconds}
