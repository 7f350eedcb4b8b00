"""Many small requests with no HTTP: `Client.map`, a plain loop and `fdcomm batch`.

Each runs in a process of its own, which counts its CPU from after its imports.
"""

import json
import re
import tempfile
import time
from pathlib import Path

import fdcomm
from fdcomm import cli

from .processes import PATIENCE, Contender
from .work import Failed

ENGINE = "tests.bench.bulk_trials:shout"
WARM_UP = 200  # requests


def shout(request):
    """Each prompt has an answer of its own, so that a mix-up shows."""
    yield request.prompt.upper()


def _prompts(count):
    return (f"prompt {number}" for number in range(count))


def alone(run, count):
    with Contender.calling(run, count=count) as process:
        return process.result(5 * PATIENCE)


def looped(count):
    def answer(prompts):
        return ["".join(shout(fdcomm.Request(prompt=prompt))) for prompt in prompts]

    return _time_answers(answer, count)


def mapped(count):
    with fdcomm.local(shout) as client:
        return _time_answers(lambda prompts: [each.text for each in client.map(prompts)], count)


def _time_answers(answer, count):
    answer(_prompts(WARM_UP))
    before = time.process_time()
    texts = answer(_prompts(count))
    used = time.process_time() - before
    _check(texts, count)
    return {"request_cpu_us": used * 1e6 / count}


def batched(count):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        output = Path(folder, "out.jsonl")
        with source.open("w") as file:
            for prompt in _prompts(count):
                line = {"custom_id": prompt, "url": "/v1/completions", "body": {"prompt": prompt}}
                print(json.dumps(line), file=file)

        before = time.process_time()
        status = cli.main(["batch", str(source), "-o", str(output), "--engine", ENGINE])
        used = time.process_time() - before
        peak_kib = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]
        if status:
            raise Failed(f"batch ended with status {status}")

        with output.open() as file:
            answers = [_answer_in(json.loads(row)) for row in file]
    _check([text for _, text in sorted(answers)], count)
    return {"request_cpu_us": used * 1e6 / count, "peak_mib": int(peak_kib) / 1024}


def _answer_in(row):
    """The number of its line, and its text."""
    return int(row["custom_id"].split()[1]), row["response"]["body"]["choices"][0]["text"]


def _check(texts, count):
    if texts != [prompt.upper() for prompt in _prompts(count)]:
        raise Failed(f"{len(texts)} answers came for {count} prompts, or one was wrong")
