"""The asyncio architecture of FastDeploy and vLLM around a fake engine, as a baseline.

FastAPI on uvicorn (uvloop, httptools), pydantic chunks, asyncio ZMQ and C msgpack. The
engine is a child process that batches continuously: each step gives every running request
one token and sends one message. It is tuned as a careful team would tune it: no access
log, no middleware, a frozen start-up heap, and one write for all events that are ready.

    python -m tests.bench.async_peer --port 8000 --step-ms 20
"""

import argparse
import asyncio
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import msgpack
import uvicorn
import zmq
import zmq.asyncio
from fastapi import FastAPI
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel, Field

from .work import WORDS

Output = dict[str, Any]


@dataclass(slots=True)
class Sequence:
    request_id: str
    max_tokens: int
    started: float
    sent: int = 0

    def step(self, now: float) -> Output:
        """Produce one token, shaped like FastDeploy's ``RequestOutput.to_dict()``."""
        index = self.sent
        token = self.sent % len(WORDS)
        self.sent += 1
        return {
            "request_id": self.request_id,
            "prompt": None,
            "prompt_token_ids": [],
            "outputs": {
                "index": 0,
                "send_idx": index,
                "token_ids": [token],
                "decode_type": 0,
                "logprob": None,
                "top_logprobs": None,
                "logprobs": None,
                "draft_token_ids": [],
                "text": WORDS[token],
                "reasoning_content": None,
            },
            "metrics": {
                "arrival_time": now,
                "inference_start_time": self.started,
                "first_token_time": None if index else now - self.started,
                "time_in_queue": None,
                "preprocess_cost_time": None,
                "model_forward_time": None,
                "model_execute_time": None,
                "request_start_time": self.started,
            },
            "finished": self.sent >= self.max_tokens,
            "num_cached_tokens": 0,
            "error_code": 200,
            "error_msg": None,
        }


def open_socket(context: Any, kind: int) -> Any:
    sock = context.socket(kind)
    sock.hwm = 0  # unbounded, so that neither process ever blocks in send
    sock.linger = 0
    return sock


def run_engine(address: str, step_s: float, parent: int) -> None:
    """Step the batch until terminated or orphaned."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent stops us
    context = zmq.Context()
    inbox = open_socket(context, zmq.PULL)
    outbox = open_socket(context, zmq.PUSH)
    inbox.bind(f"{address}/in")
    outbox.connect(f"{address}/out")
    pack = msgpack.Packer().pack
    running: dict[str, Sequence] = {}
    due = 0.0
    while os.getppid() == parent:
        if not running:
            if not inbox.poll(500):
                continue
            due = time.monotonic()
        while True:
            try:
                message = msgpack.unpackb(inbox.recv(zmq.NOBLOCK))
            except zmq.Again:
                break
            request_id = message["request_id"]
            if message.get("abort"):
                running.pop(request_id, None)
            else:
                running[request_id] = Sequence(request_id, message["max_tokens"], time.time())
        if step_s:
            due = max(due + step_s, time.monotonic())
            time.sleep(max(0.0, due - time.monotonic()))
        now = time.time()
        batch = [sequence.step(now) for sequence in running.values()]
        for output in batch:
            if output["finished"]:
                del running[output["request_id"]]
        if batch:
            outbox.send(pack(batch))


class CompletionRequest(BaseModel):
    model: str = "default"
    prompt: str
    max_tokens: int = Field(16, ge=1)
    stream: bool = False
    ignore_eos: bool = False


class Choice(BaseModel):
    index: int = 0
    text: str
    logprobs: None = None
    finish_reason: str | None = None


class Chunk(BaseModel):
    id: str
    object: str = "text_completion"
    created: int
    model: str
    choices: list[Choice]


class Completion(Chunk):
    usage: dict[str, int]


class EngineClient:
    """Submits requests and routes each step's outputs to per-request queues."""

    def __init__(self, address: str) -> None:
        self.context = zmq.asyncio.Context()
        self._requests = open_socket(self.context, zmq.PUSH)
        self._requests.connect(f"{address}/in")
        self._outputs = open_socket(self.context, zmq.PULL)
        self._outputs.bind(f"{address}/out")
        self._queues: dict[str, asyncio.Queue[Output]] = {}

    async def dispatch(self) -> None:
        while True:
            for output in msgpack.unpackb(await self._outputs.recv()):
                if (queue := self._queues.get(output["request_id"])) is not None:
                    queue.put_nowait(output)

    async def generate(
        self, request_id: str, request: CompletionRequest, coalesce: bool
    ) -> AsyncIterator[list[Output]]:
        """Yield outputs as they come, and abort the request if the caller leaves early."""
        queue = self._queues[request_id] = asyncio.Queue()
        finished = False
        try:
            await self._send(request_id=request_id, **request.model_dump())
            while not finished:
                ready = [await queue.get()]
                while coalesce and not queue.empty():
                    ready.append(queue.get_nowait())
                finished = ready[-1]["finished"]
                yield ready
        finally:
            del self._queues[request_id]
            if not finished and not self._requests.closed:
                await self._send(request_id=request_id, abort=True)

    async def _send(self, **message: Any) -> None:
        await self._requests.send(msgpack.packb(message))


def create_app(address: str, coalesce: bool) -> FastAPI:
    engine = EngineClient(address)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        dispatcher = asyncio.create_task(engine.dispatch())
        gc.freeze()
        yield
        dispatcher.cancel()
        engine.context.destroy()

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    async def events(request_id: str, request: CompletionRequest) -> AsyncIterator[str]:
        created = int(time.time())
        async for ready in engine.generate(request_id, request, coalesce):
            text = ""
            for output in ready:
                reason = "length" if output["finished"] else None
                choice = Choice(text=output["outputs"]["text"], finish_reason=reason)
                chunk = Chunk(id=request_id, created=created, model=request.model, choices=[choice])
                text += f"data: {chunk.model_dump_json()}\n\n"
            yield text
        yield "data: [DONE]\n\n"

    @app.post("/v1/completions")
    async def completions(request: CompletionRequest) -> Response:
        request_id = f"cmpl-{uuid.uuid4()}"
        if request.stream:
            return StreamingResponse(events(request_id, request), media_type="text/event-stream")
        texts = [
            output["outputs"]["text"]
            async for ready in engine.generate(request_id, request, coalesce)
            for output in ready
        ]
        prompt_tokens = len(request.prompt.split())
        completion = Completion(
            id=request_id,
            created=int(time.time()),
            model=request.model,
            choices=[Choice(text="".join(texts), finish_reason="length")],
            usage={
                "prompt_tokens": prompt_tokens,
                "completion_tokens": len(texts),
                "total_tokens": prompt_tokens + len(texts),
            },
        )
        return Response(completion.model_dump_json(), media_type="application/json")

    @app.get("/health")
    async def health() -> Response:
        return Response()

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description="An asyncio baseline on 127.0.0.1.")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--step-ms", type=float, default=0.0, help="engine step; 0 is unpaced")
    parser.add_argument("--no-coalesce", action="store_true", help="one write per token")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        address = f"ipc://{directory}"
        # Fork before any thread or ZMQ context exists.
        engine = multiprocessing.get_context("fork").Process(
            target=run_engine, args=(address, args.step_ms / 1e3, os.getpid())
        )
        engine.start()
        try:
            # uvicorn re-raises SIGTERM after its own shutdown; unwind instead of dying.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            uvicorn.run(
                create_app(address, coalesce=not args.no_coalesce),
                host="127.0.0.1",
                port=args.port,
                loop="uvloop",
                http="httptools",
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                timeout_graceful_shutdown=2,
            )
        finally:
            engine.terminate()
            engine.join()


if __name__ == "__main__":
    main()
