"""The node that reserves a request's blocks, adopts its state and streams its tokens."""

from __future__ import annotations

import math
from typing import Any, Iterator

from ..engine.base import Engine, blame_engine
from ..errors import Unavailable
from ..messages import Prompt, Request, is_integer
from ..rows import Row, Step, count_tokens, error_row, is_last
from ..transport import wire
from ..transport.engine_side.server import Server
from .handoff import Handoff, blocks_in, goes_on, reading
from .limits import SPARE_BLOCKS
from .link import Message
from .role import Role


class Decode(Role):
    name = "decode"
    needs = "adopt"
    failure_kind = "cache_sync"

    def __init__(self, engine: Engine, server: Server, **settings: Any) -> None:
        super().__init__(engine, server, **settings)
        self._first_tokens: dict[str, list[Row]] = {}
        self._adopted: set[str] = set()
        # For each request without max_tokens: how many more tokens fit in its blocks.
        self._room: dict[str, int] = {}
        server.register("prefill_failed", self._prefill_failed)

    def _prefill_failed(self, request_id: str, ticket: str, error: dict[str, Any]) -> None:
        """The front end says what a dead prefill node can't."""
        self._inbox.put(Message("decode", str(request_id), {"ticket": ticket, "error": error}, []))

    def _steps(self, handoff: Handoff) -> Iterator[None]:
        request = handoff.request
        handoff.allow(self._kv_wait + self._handoff_timeout, "the prefill node")
        ask = yield from handoff.hear("prefill")
        with reading(ask):
            if type(ask.body["from"]) is not str or not is_integer(ask.body["prompt_tokens"], 0):
                raise TypeError
        handoff.source = blocks_in(ask)
        handoff.peer = ask.body["from"]
        handoff.prompt_tokens = ask.body["prompt_tokens"]

        reply_tokens = request.max_tokens
        if reply_tokens is None:  # the spare blocks alone must not make a prompt too large
            room = max(self._pool.size * self._pool.block_size - handoff.prompt_tokens, 0)
            reply_tokens = min(SPARE_BLOCKS * self._pool.block_size, room)
        yield from self._reserve(handoff, handoff.prompt_tokens + reply_tokens)
        self._on_blocks(request.id, handoff.source, tuple(handoff.blocks))
        self._tell_peer(handoff, "cache_sync", {"blocks": handoff.blocks})

        handoff.allow(self._handoff_timeout, "the prefill node's state")
        state = yield from handoff.hear("decode")
        with reading(state):
            tokens = [_unpack(packed) for packed in state.body["outputs"]]
            if not isinstance(state.body["prompt"], (dict, type(None))):
                raise TypeError
            if "state" not in state.body and goes_on(request, tokens):
                raise ValueError
        handoff.result = {**state.body, "outputs": tokens}
        handoff.buffers = state.buffers
        handoff.peer = None
        handoff.deadline = math.inf
        handoff.stop_sending()  # the grant did arrive, though its ack may be lost
        self._ready[request.id] = handoff

    # For the runner

    def add(self, request: Request) -> Prompt | None:
        handoff = self._handoffs[request.id]
        result = handoff.result or {}
        buffers = handoff.buffers
        handoff.result = None
        handoff.buffers = ()
        prompt: Prompt | None = result["prompt"]
        if "state" in result:  # if not, the request ended at its first token
            self._move_state(request, result["state"], buffers)
            self._adopted.add(request.id)
            if request.max_tokens is None:
                capacity = len(handoff.blocks) * self._pool.block_size
                self._room[request.id] = capacity - handoff.prompt_tokens
        self._first_tokens[request.id] = result["outputs"]
        return prompt

    def step_rows(self) -> Step:
        first_tokens = self._first_tokens.items()
        step = [(request_id, token) for request_id, tokens in first_tokens for token in tokens]
        self._first_tokens.clear()
        if self._adopted:
            step += self._engine.step_rows()
        if not self._room:
            return step
        return [(request_id, self._find_room(request_id, token)) for request_id, token in step]

    def _find_room(self, request_id: str, token: Row) -> Row:
        """A reply of no stated length takes blocks as it grows, and fails if there are none."""
        handoff = self._handoffs.get(request_id)
        if handoff is None or request_id not in self._room or is_last(token):
            return token
        self._room[request_id] -= count_tokens(token, blank=1)
        if self._room[request_id] < 0:
            count = self._pool.blocks_for(-self._room[request_id])
            if not self._take_blocks(handoff, count):
                error = Unavailable("the decode node ran out of KV blocks: set max_tokens")
                return error_row(error)
            self._room[request_id] += count * self._pool.block_size
            try:
                self._on_blocks(request_id, handoff.source, tuple(handoff.blocks))
            except BaseException as fault:
                return error_row(blame_engine(fault, request_id))
        return token

    def remove(self, request_id: str) -> None:
        self._first_tokens.pop(request_id, None)
        self._room.pop(request_id, None)
        if request_id in self._adopted:
            self._adopted.remove(request_id)
            self._engine.remove(request_id)

    def send_rows(self, step: Step) -> None:
        for request_id, row in step:  # first, so that whoever sees the end sees the blocks free
            if is_last(row):
                self._release(request_id)
        self._server.send_rows(step)


def _unpack(packed: dict[str, Any]) -> Row:
    token = wire.decode_row(wire.to_json(packed["row"]))
    # A part of the wrong type raises here. In a step it would fail the whole batch.
    wire.encode_row(token)
    _, token_ids, parts = token
    return (bytes.fromhex(packed["bytes"]), token_ids, parts) if "bytes" in packed else token
