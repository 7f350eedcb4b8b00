"""NVIDIA Dynamo's Rust front end with Python workers, all on loopback, with no etcd or NATS.

Its workers give token ids, and its front end turns them into text. So it does more than the others.
"""

import argparse
import asyncio
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from .work import WORDS

END = len(WORDS)  # the id of the end of a sequence, which no worker gives
UNKNOWN = END + 1  # and of every word of a prompt
ON_LOOPBACK = {
    "DYN_TCP_RPC_HOST": "127.0.0.1",
    "DYN_TCP_RESPONSE_STREAM_HOST": "127.0.0.1",
    "DYN_EVENT_PLANE_HOST": "127.0.0.1",
    "DYN_SYSTEM_HOST": "127.0.0.1",
}
QUIET = {"DYN_LOG": "error,request_span=error"}


def write_model(folder):
    """A tokenizer whose ids are the benchmark's words."""
    vocabulary = {word: number for number, word in enumerate([*WORDS, "</s>", "<unk>"])}
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Whitespace"},
            "decoder": {"type": "Fuse"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
        },
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "eos_token_id": END,
            "max_position_embeddings": 32768,
            "vocab_size": len(vocabulary),
        },
        "tokenizer_config.json": {"chat_template": "{{ messages[0].content }}"},
    }
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content))


async def work(folder, step_ms):
    from dynamo.llm import ModelInput, ModelType, WorkerType, register_model
    from dynamo.runtime import DistributedRuntime

    loop = asyncio.get_running_loop()
    step = asyncio.Event()

    async def keep_pace():
        while True:
            await asyncio.sleep(step_ms / 1000 - loop.time() % (step_ms / 1000))
            step.set()
            step.clear()

    async def generate(request):
        # A request that has moved here has what it said so far at the end of its prompt.
        first = sum(token < END for token in request["token_ids"])
        end = first + request["stop_conditions"]["max_tokens"]
        for place in range(first, end):
            if step_ms:
                await step.wait()
            output = {"token_ids": [place % len(WORDS)]}
            if place == end - 1:
                output["finish_reason"] = "length"
            yield output

    runtime = DistributedRuntime(loop, "file", "tcp", event_plane="zmq")
    endpoint = runtime.endpoint("dynamo.backend.generate")
    await register_model(
        ModelInput.Tokens,
        ModelType.Completions,
        endpoint,
        folder,
        "default",
        worker_type=WorkerType.Aggregated,
    )
    await asyncio.gather(endpoint.serve_endpoint(generate), *([keep_pace()] if step_ms else []))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int)
    parser.add_argument("--step-ms", type=float, default=0)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--work-on", metavar="FOLDER", help="be a worker for the model there")
    args = parser.parse_args()
    if args.work_on:
        import uvloop

        uvloop.run(work(args.work_on, args.step_ms))
        return

    folder = tempfile.mkdtemp()  # the benchmark removes its parent
    write_model(folder)
    os.environ.update(ON_LOOPBACK, **QUIET, DYN_FILE_KV=tempfile.mkdtemp(), HOME=folder)
    worker = [sys.executable, "-m", __spec__.name, "--work-on", folder]
    for _ in range(args.workers):
        subprocess.Popen([*worker, "--step-ms", str(args.step_ms)])
    sys.argv[1:] = [
        "--http-host=127.0.0.1",
        f"--http-port={args.port}",
        "--discovery-backend=file",
        "--request-plane=tcp",
        "--event-plane=zmq",
        f"--migration-limit={3 if args.workers > 1 else 0}",
    ]
    runpy.run_module("dynamo.frontend", run_name="__main__")


if __name__ == "__main__":
    main()
