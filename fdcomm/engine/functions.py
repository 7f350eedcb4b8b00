"""Which engine runs which form of function, and the form that answers a whole batch."""

from __future__ import annotations

import functools
from typing import Any, Mapping, TypeVar, cast

from ..errors import ConfigError, EngineError
from ..messages import Output, Request, is_integer
from .base import Engine, blame_engine
from .generator import Function, FunctionEngine, GeneratorEngine, whole_answer
from .threads import ThreadedEngine, takes_emit

EMIT_THREADS = 8  # for a function that takes `emit`, unless `threads` says otherwise

F = TypeVar("F", bound=Function)


def as_engine(engine: Engine | Function, threads: int | None = None) -> Engine:
    """An `Engine` as it is, or the one that runs this function."""
    if threads is not None and not is_integer(threads, 1):
        raise ConfigError(f"threads must be 1 or more, not {threads!r}")
    if isinstance(engine, FunctionEngine) and threads is not None:
        engine = engine.function  # it was wrapped before the number of threads was known

    is_batched = getattr(engine, "_fdcomm_batched", None) is True
    if threads is not None and (is_batched or isinstance(engine, Engine)):
        raise ConfigError("threads are for a function of one request, and this engine batches")
    if isinstance(engine, Engine):
        return engine
    if not callable(engine) or isinstance(engine, type):
        raise ConfigError(f"an engine is an instance of Engine or a function, not {engine!r}")
    if is_batched:
        return BatchedEngine(engine)
    if threads is not None or takes_emit(engine):
        return ThreadedEngine(engine, threads or EMIT_THREADS)
    return GeneratorEngine(engine)


def batched(function: F) -> F:
    """Mark a function that takes a list of requests and returns a whole answer for each."""

    @functools.wraps(function)
    def marked(*arguments: Any, **keywords: Any) -> Any:  # a bound method can't carry a mark
        return function(*arguments, **keywords)

    vars(marked)["_fdcomm_batched"] = True
    return cast(F, marked)


class BatchedEngine(FunctionEngine):
    """A step is one call of the function, and it ends every request."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self._requests: dict[str, Request] = {}

    def add(self, request: Request) -> None:
        self._requests[request.id] = request

    def step(self) -> list[Output]:
        return self._answer(list(self._requests.values()))

    def remove(self, request_id: str) -> None:
        del self._requests[request_id]

    def _answer(self, requests: list[Request]) -> list[Output]:
        """If a batch fails, try each of its requests alone, so that only the bad ones fail."""
        try:
            return self._call(requests)
        except BaseException as error:
            failure = blame_engine(error, *[request.id for request in requests])
        if len(requests) == 1:
            return [Output(requests[0].id, error=failure)]
        return [output for request in requests for output in self._answer([request])]

    def _call(self, requests: list[Request]) -> list[Output]:
        result = self.function(list(requests))  # a copy, as the function may sort it
        if result is None or isinstance(result, (str, bytes, Output, Mapping, set)):
            raise EngineError(f"the engine returned {type(result).__name__}, not a list")
        answers = list(result)
        if len(answers) != len(requests):
            raise EngineError(f"the engine gave {len(answers)} answers to {len(requests)} requests")
        return [whole_answer(request.id, answer) for request, answer in zip(requests, answers)]
