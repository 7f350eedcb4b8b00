"""The node that computes a prompt and its first token, and sends the state on.

Blocks are taken here first and on the decode node second. With one order for all, no two requests
can each hold what the other waits for.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Generator, Iterator

from ..engine.base import Engine, blame_engine, is_scoring, prepare
from ..errors import InvalidRequest, bad_output
from ..messages import Output, Prompt, Request
from ..rows import Row, Step, error_row
from ..transport import wire
from ..transport.engine_side.server import Server
from .handoff import Handoff, blocks_in, goes_on
from .role import Role


class Prefill(Role):
    name = "prefill"
    needs = "export"
    failure_kind = "decode"

    def __init__(
        self, engine: Engine, server: Server, *, cache_task: bool = False, **settings: Any
    ) -> None:
        """With `cache_task`, compute ahead of the grant, and hold the state until it comes."""
        super().__init__(engine, server, **settings)
        self._cache_task = cache_task

    def _steps(self, handoff: Handoff) -> Iterator[None]:
        request = handoff.request
        given = request.handoff or {}
        handoff.peer = str(given.get("decode"))
        tokens = yield from self._count_prompt(handoff)
        yield from self._reserve(handoff, tokens)

        address = given.get("prefill")  # as the operator wrote it: ours may be 0.0.0.0
        ask = {"from": address, "prompt_tokens": tokens, "blocks": handoff.blocks}
        self._tell_peer(handoff, "prefill", ask)
        if self._cache_task:
            self._ready[request.id] = handoff
        handoff.allow(self._kv_wait + self._handoff_timeout, "the decode node's blocks")
        destination = blocks_in((yield from handoff.hear("cache_sync")))
        self._on_blocks(request.id, tuple(handoff.blocks), destination)

        handoff.allow(self._handoff_timeout, "the hand-off")
        if not self._cache_task:
            self._ready[request.id] = handoff
        while handoff.result is None:
            yield
        try:
            sending = self._tell_peer(handoff, "decode", handoff.result, handoff.buffers)
        except InvalidRequest as error:
            rule = "export must return JSON data within message_bytes, and contiguous buffers"
            raise bad_output(f"the engine exported a bad state: {rule}") from error

        # The front end hears "done" only once the decode node has the state. A failure is
        # for `_resume` to see.
        while not sending.done() or sending.exception():
            yield
        self._release(request.id)
        self._server.send([Output(request.id, finish_reason="stop")])

    def _count_prompt(self, handoff: Handoff) -> Generator[None, None, int]:
        """Only the engine can count. With no step after `add`, it computes nothing."""
        request = replace(handoff.request)  # the runner must get its own unprepared
        prepare(request, self.capabilities)
        request = replace(request, echo=False, logprobs=None)
        while not self._engine.has_room(request):  # with room, a 400 need not wait in line
            yield from self._wait_for_turn(handoff)
            yield
        ids = (self._engine.add(request) or {}).get("token_ids")
        self._engine.remove(request.id)
        return request.count_prompt() if ids is None else len(ids)

    # For the runner, to which every request ends at its first token

    def add(self, request: Request) -> Prompt | None:
        handoff = self._handoffs[request.id]
        handoff.prompt = self._engine.add(request)
        if request.max_tokens == 0 and not is_scoring(handoff.prompt):  # the runner takes no step
            handoff.result = {"prompt": handoff.prompt, "outputs": []}
        return handoff.prompt

    def step_rows(self) -> Step:
        tokens: dict[str, list[Row]] = {}
        for request_id, token in self._engine.step_rows():
            if request_id in self._handoffs:
                tokens.setdefault(request_id, []).append(token)
        return [(request_id, self._ending(request_id, each)) for request_id, each in tokens.items()]

    def _ending(self, request_id: str, tokens: list[Row]) -> Row:
        """The tokens go as they are: the decode node's runner sees to stop strings and usage."""
        if "error" in tokens[0][2]:  # for this node's runner to log
            return tokens[0]
        handoff = self._handoffs[request_id]
        try:
            result = {"prompt": handoff.prompt, "outputs": [_pack(token) for token in tokens]}
            if goes_on(handoff.request, tokens):
                result["state"], handoff.buffers = self._move_state(request_id)
        except BaseException as error:
            return error_row(blame_engine(error, request_id))
        handoff.result = result
        return "", [], {"finish_reason": "stop"}

    def remove(self, request_id: str) -> None:
        self._engine.remove(request_id)

    def send_rows(self, step: Step) -> None:
        for request_id, (_, _, parts) in step:
            if "error" in parts:
                self._end(request_id, parts["error"])
            else:
                self._resume(request_id)


def _pack(token: Row) -> dict[str, Any]:
    """A token may be half a character, so bytes travel as bytes."""
    text, token_ids, parts = token
    if isinstance(text, bytes):
        return {**_pack(("", token_ids, parts)), "bytes": text.hex()}
    return {"row": wire.from_json(wire.encode_row(token))}
