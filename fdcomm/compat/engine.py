"""A FastDeploy engine as an `Engine`: `add` sends, `step` polls and `remove` aborts.

The runner over it applies `max_tokens`, stop strings, echo and usage.
"""

from __future__ import annotations

from ..engine.base import Engine
from ..errors import EngineError, Error, copy_of
from ..messages import Prompt, Request
from ..rows import Row, Step, error_row, is_last, row_of
from .link import Arrival, Link
from .requests import RequestWriter
from .results import ResultReader
from .settings import Settings

STEP_WAIT = 0.002  # seconds that a step waits for results, and so the most that a new request does


class FastDeployEngine(Engine):
    capabilities = ("*", "token_ids", "logprobs", "embeddings")  # it can send any request

    def __init__(self, link: Link, settings: Settings) -> None:
        self._link = link
        self._writer = RequestWriter(settings)
        self._readers: dict[str, ResultReader] = {}  # by the id on the wire

    def add(self, request: Request) -> Prompt:
        message = self._writer.write(request)
        prompt = self._writer.prompt_of(request, message)
        wire_id = message["request_id"]
        self._link.send(wire_id, message)
        self._readers[wire_id] = ResultReader(request, message.get("max_tokens"), self._writer)
        return prompt

    def step_rows(self) -> Step:
        step = []
        for wire_id, arrival in self._link.take(STEP_WAIT):
            reader = self._readers.get(wire_id)
            if reader is not None and (row := _read(reader, arrival)):
                step.append((reader.request_id, row))
                if is_last(row):
                    del self._readers[wire_id]
        return step

    def remove(self, request_id: str) -> None:
        wire_id = self._writer.wire_id(request_id)
        self._readers.pop(wire_id, None)
        self._link.forget(wire_id)
        if not self._readers:  # no step will come to take what is left
            self._link.take(0)


def _read(reader: ResultReader, arrival: Arrival) -> Row | None:
    """A fault ends its own request, and no other."""
    try:
        if isinstance(arrival, Error):
            raise arrival
        output = reader.read(arrival)
        return None if output is None else row_of(output)
    except Error as error:
        failure = copy_of(error)  # as one that no code raised, so that HTTP callers see its text
    except Exception as error:
        failure = EngineError(f"the engine sent a result that can't be read: {error!r}")
    return error_row(failure)
