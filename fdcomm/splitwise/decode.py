"""The node that reserves a request's blocks, adopts its state and streams its tokens."""

from __future__ import annotations

import math
from collections import OrderedDict
from typing import Any, Iterable

from ..errors import Unavailable
from ..limits import REMEMBERED_IDS
from ..messages import Output, Prompt, Request, is_integer
from ..transport import wire
from .handoff import Handoff, blocks_in, goes_on, reading
from .limits import SPARE_BLOCKS
from .link import Message
from .role import Role


class Decode(Role):
    name = "decode"
    needs_method = "adopt"
    failure_kind = "cache_sync"

    def _prepare(self) -> None:
        self._early: OrderedDict[str, Message] = (
            OrderedDict()
        )  # by ticket; they hold no blocks and no buffers
        self._first_tokens: dict[str, list[Output]] = {}
        self._adopted: set[str] = set()
        self._room: dict[
            str, int
        ] = {}  # tokens that fit in the blocks of each request without max_tokens
        self._server.register("prefill_failed", self._prefill_failed)

    def _prefill_failed(self, request_id: str, ticket: str, error: dict[str, Any]) -> None:
        """The front end says what a dead prefill node can't."""
        self._post(Message("decode", str(request_id), {"ticket": ticket, "error": error}, []))

    def _begin(self, handoff: Handoff) -> None:
        self._await(handoff, "the prefill node", self._kv_wait + self._handoff_timeout)
        if handoff.ticket in self._early:
            self._hear(handoff, self._early.pop(handoff.ticket))

    def _on_stray(self, message: Message) -> None:
        """The prefill node may be ahead of the front end's own copy of the request."""
        if message.kind == "prefill" or "error" in message.body:
            self._early[str(message.body.get("ticket"))] = message._replace(buffers=[])
            if len(self._early) > REMEMBERED_IDS:
                self._early.popitem(last=False)

    def _on_message(self, handoff: Handoff, message: Message) -> None:
        body = message.body
        if message.kind == "prefill" and handoff.peer is None:
            with reading(message):
                if type(body["from"]) is not str or not is_integer(body["prompt_tokens"], 0):
                    raise TypeError
            handoff.peer, handoff.peer_blocks = body["from"], blocks_in(message)
            handoff.prompt_tokens, reply = body["prompt_tokens"], handoff.request.max_tokens
            if reply is None:  # the spare blocks alone must not make a prompt too large
                room = self._pool.size * self._pool.block_size - handoff.prompt_tokens
                reply = max(min(SPARE_BLOCKS * self._pool.block_size, room), 0)
            self._join_line(handoff, handoff.prompt_tokens + reply)
        elif message.kind == "decode" and handoff.blocks:
            with reading(message):
                tokens = [_unpack(message.request_id, packed) for packed in body["outputs"]]
                if not isinstance(body["prompt"], (dict, type(None))):
                    raise TypeError
                if "state" not in body and goes_on(handoff.request, tokens):
                    raise ValueError
            handoff.result, handoff.buffers = {**body, "outputs": tokens}, message.buffers
            handoff.peer, handoff.deadline = None, math.inf
            if handoff.sending is not None:
                handoff.sending.cancel()  # the grant did arrive, though its ack may be lost
            self._ready[handoff.request.id] = handoff

    def _on_reserved(self, handoff: Handoff) -> None:
        self._tell_engine(handoff, handoff.peer_blocks or (), handoff.blocks)
        self._tell_peer(handoff, "cache_sync", {"blocks": handoff.blocks})
        self._await(handoff, "the prefill node's state", self._handoff_timeout)

    # For the runner

    def add(self, request: Request) -> Prompt | None:
        handoff = self._handoffs[request.id]
        result, buffers = handoff.result or {}, handoff.buffers
        handoff.result, handoff.buffers = None, ()
        prompt: Prompt | None = result["prompt"]
        if "state" in result:  # if not, the request ended at its first token
            self._engine.adopt(request, result["state"], buffers)
            self._adopted.add(request.id)
            if request.max_tokens is None:
                self._room[request.id] = (
                    len(handoff.blocks) * self._pool.block_size - handoff.prompt_tokens
                )
        self._first_tokens[request.id] = result["outputs"]
        return prompt

    def step(self) -> list[Output]:
        tokens = [token for first in self._first_tokens.values() for token in first]
        self._first_tokens.clear()
        if self._adopted:
            tokens += self._engine.step()
        return [self._house(token) for token in tokens] if self._room else tokens

    def _house(self, token: Output) -> Output:
        """A reply of no stated length takes blocks as it grows, and fails if there are none."""
        request_id = token.request_id
        if (
            request_id in self._room
            and request_id in self._handoffs
            and token.finish_reason is None
        ):
            self._room[request_id] -= len(token.token_ids) or 1
            if self._room[request_id] < 0:
                handoff, count = (
                    self._handoffs[request_id],
                    self._pool.blocks_for(-self._room[request_id]),
                )
                if not self._take_blocks(handoff, count):
                    return Output(
                        request_id,
                        error=Unavailable("the decode node ran out of KV blocks: set max_tokens"),
                    )
                self._room[request_id] += count * self._pool.block_size
                self._attempt(self._tell_engine, handoff, handoff.peer_blocks or (), handoff.blocks)
        return token

    def remove(self, request_id: str) -> None:
        self._first_tokens.pop(request_id, None)
        self._room.pop(request_id, None)
        if request_id in self._adopted:
            self._adopted.remove(request_id)
            self._engine.remove(request_id)

    def send(self, outputs: Iterable[Output]) -> None:
        outputs = list(outputs)
        for output in outputs:  # first, so that whoever sees the end also sees the blocks free
            if (
                output.finish_reason is not None or output.error is not None
            ) and output.request_id in self._handoffs:
                self._release(self._handoffs[output.request_id])
        self._server.send(outputs)


def _unpack(request_id: str, packed: dict[str, Any]) -> Output:
    token = wire.decode_row(request_id, 0, packed["row"])
    wire.encode_row(
        token
    )  # a part of the wrong type raises here, and not in a step, which would fail the whole batch
    if "bytes" in packed:
        token.text = bytes.fromhex(packed["bytes"])  # type: ignore[assignment]  # the runner decodes bytes
    return token
