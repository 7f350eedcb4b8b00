"""The node that computes a prompt and its first token, and sends the state on.

Blocks are taken here first and on the decode node second. With one order for all, no two requests
can each hold what the other waits for.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import replace
from typing import Any, Iterable

from ..engine.base import Engine, blame_engine, is_scoring, prepare
from ..errors import InvalidRequest, bad_output
from ..messages import Output, Prompt, Request
from ..transport import wire
from ..transport.engine_side.server import Server
from .handoff import Handoff, blocks_in, goes_on
from .link import Message
from .role import Role


class Prefill(Role):
    name = "prefill"
    failure_kind = "decode"

    def __init__(
        self, engine: Engine, server: Server, *, cache_task: bool = False, **settings: Any
    ) -> None:
        """With `cache_task`, compute ahead of the grant, and hold the state until it comes."""
        self._export_state = self._method_of(engine, "export")
        super().__init__(engine, server, **settings)
        self._cache_task = cache_task
        self._prompts: dict[str, Prompt | None] = {}  # of the requests that the engine has
        self._uncounted: OrderedDict[str, Request] = OrderedDict()  # the engine has no room yet

    def _begin(self, handoff: Handoff) -> None:
        """It counts a copy, as the runner must get the request unprepared."""
        request = replace(handoff.request)
        handoff.peer = str((request.handoff or {}).get("decode"))
        prepare(request, self.capabilities)
        self._await(handoff, "room in its engine", self._kv_wait)
        self._uncounted[request.id] = replace(request, echo=False, logprobs=None)

    def _advance(self) -> None:
        while self._uncounted:
            request = next(iter(self._uncounted.values()))
            self._attempt(self._count_prompt, self._handoffs[request.id], request)
            if request.id in self._uncounted:
                break  # the engine has no room
        super()._advance()

    def _count_prompt(self, handoff: Handoff, request: Request) -> None:
        """Only the engine can count. With no step after `add`, it computes nothing."""
        if not self._engine.has_room(request):
            return
        del self._uncounted[request.id]
        prompt = self._engine.add(request)
        self._engine.remove(request.id)
        ids = (prompt or {}).get("token_ids")
        handoff.prompt_tokens = request.count_prompt() if ids is None else len(ids)
        self._join_line(handoff, handoff.prompt_tokens)

    def _on_reserved(self, handoff: Handoff) -> None:
        given = handoff.request.handoff or {}
        body = {
            "from": given.get("prefill"),  # as the operator wrote it: ours may be 0.0.0.0
            "prompt_tokens": handoff.prompt_tokens,
            "blocks": handoff.blocks,
        }
        self._tell_peer(handoff, "prefill", body)
        self._await(handoff, "the decode node's blocks", self._kv_wait + self._handoff_timeout)
        if self._cache_task:
            self._ready[handoff.request.id] = handoff

    def _on_message(self, handoff: Handoff, message: Message) -> None:
        if handoff.peer_blocks is None and handoff.blocks:
            handoff.peer_blocks = blocks_in(message)
            self._tell_engine(handoff)
            self._await(handoff, "the hand-off", self._handoff_timeout)
            if self._cache_task:
                self._hand_over(handoff)
            else:
                self._ready[handoff.request.id] = handoff

    def _hand_over(self, handoff: Handoff) -> None:
        """It takes both the result and the grant, which come in either order."""
        if handoff.result is not None and handoff.peer_blocks is not None:
            try:
                self._tell_peer(handoff, "decode", handoff.result, handoff.buffers, last=True)
            except InvalidRequest as error:
                rule = "export must return JSON data within message_bytes, and contiguous buffers"
                raise bad_output(f"the engine exported a bad state: {rule}") from error

    def _release(self, handoff: Handoff) -> bool:
        released = super()._release(handoff)
        if released:
            self._uncounted.pop(handoff.request.id, None)
        return released

    # For the runner, to which every request ends at its first token

    def add(self, request: Request) -> Prompt | None:
        prompt = self._engine.add(request)
        self._prompts[request.id] = prompt
        if request.max_tokens == 0 and not is_scoring(prompt):  # the runner takes no step
            self._handoffs[request.id].result = {"prompt": prompt, "outputs": []}
        return prompt

    def step(self) -> list[Output]:
        tokens: dict[str, list[Output]] = {}
        for token in self._engine.step():
            tokens.setdefault(token.request_id, []).append(token)
        endings = []
        for request_id, first_tokens in tokens.items():
            if request_id not in self._handoffs:
                continue
            if first_tokens[0].error is not None:  # for this node's runner to log
                endings.append(first_tokens[0])
                continue
            try:
                self._export(self._handoffs[request_id], first_tokens)
                endings.append(Output(request_id, finish_reason="stop"))
            except BaseException as error:
                endings.append(Output(request_id, error=blame_engine(error, request_id)))
        return endings

    def _export(self, handoff: Handoff, tokens: list[Output]) -> None:
        """The tokens go as they are: the decode node's runner sees to stop strings and usage."""
        request = handoff.request
        result = {
            "prompt": self._prompts[request.id],
            "outputs": [_pack(token) for token in tokens],
        }
        if goes_on(request, tokens):
            result["state"], handoff.buffers = self._export_state(request.id)
        handoff.result = result

    def remove(self, request_id: str) -> None:
        del self._prompts[request_id]
        self._engine.remove(request_id)

    def send(self, outputs: Iterable[Output]) -> None:
        """The front end hears "done" only once the decode node has the state."""
        for output in outputs:
            handoff = self._handoffs.get(output.request_id)
            if handoff is not None and output.error is not None:
                self._end(handoff, output.error)
            elif handoff is not None:
                self._attempt(self._hand_over, handoff)


def _pack(token: Output) -> dict[str, Any]:
    """A token may be half a character, so bytes travel as bytes."""
    text: Any = token.text
    if not isinstance(text, bytes):
        return {"row": wire.from_json(wire.encode_row(token))}
    packed = _pack(replace(token, text=""))
    return {**packed, "bytes": text.hex()}
