"""A function as an engine: one that yields its tokens, returns them, emits them or takes a batch.

What a function raises goes to the runner as its request's `error`. The runner logs it.
"""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Iterable, Mapping
from typing import Any, Callable, Iterator, TypeVar, cast
from zlib import crc32

from ..errors import Aborted, ConfigError, bad_output
from ..messages import Output, Request, is_integer
from ..rows import NO_PARTS, Row, Step, error_row, is_last, row_of
from .base import Engine, blame_engine
from .threads import Emit, ThreadedEngine

EMIT_THREADS = 8  # for a function that takes `emit`, unless `threads` says otherwise
_NOT_ASYNC = (
    "an engine can't be `async def`: "
    "write a plain function that calls asyncio.run, and serve it with --threads N"
)

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


def as_engine(given: Engine | Function, threads: int | None, max_batch: int) -> Engine:
    """An `Engine` as it is, or the one that runs this function."""
    is_batched = getattr(given, "_fdcomm_batched", None) is True
    if threads is not None and not is_integer(threads, 1):
        raise ConfigError(f"threads must be 1 or more, not {threads!r}")
    if threads is not None and (is_batched or isinstance(given, Engine)):
        raise ConfigError("threads are for a function of one request, and this engine batches")
    if isinstance(given, Engine):
        refuse_async(given.add, given.step, given.remove, given.has_room, given.close)
        return given
    if not callable(given) or isinstance(given, type):
        raise ConfigError(f"an engine is an instance of Engine or a function, not {given!r}")
    refuse_async(given, type(given).__call__)

    # Threads beyond `max_batch` would stay free, and so hide that all the others are stuck.
    pool_size = min(threads or EMIT_THREADS, max_batch)
    takes_emit = _takes_emit(given)
    engine: Engine
    if is_batched:
        engine = BatchedEngine(given)
    elif takes_emit or threads is not None:
        engine = ThreadedEngine(functools.partial(_run, given, takes_emit), pool_size)
    else:
        engine = GeneratorEngine(given)
    engine.capabilities = getattr(given, "capabilities", ())
    return engine


def refuse_async(*functions: Function) -> None:
    if any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in functions):
        raise ConfigError(_NOT_ASYNC)


# One call of a function


class Answer:
    """Turns what one call of a function yields, emits and returns into rows."""

    # Every token touches it, and slots spare a miss of the processor's cache.
    __slots__ = ("_checksum", "_whole", "has_begun", "tokens")

    def __init__(self) -> None:
        self.tokens: Iterator[Any] = iter(())
        self.has_begun = False
        self._whole: Row | None = None  # in place of tokens
        self._checksum = 0  # for `ending` to compare with, as the text may be too long to keep

    def read(self, result: Any) -> None:
        """Take what the call returned: its tokens, or its whole answer."""
        # Iterating over a mapping or a set would give keys, or items in no order.
        is_one_value = isinstance(result, (str, bytes, Output, Mapping, set, frozenset))
        is_iterable = isinstance(result, Iterable) or hasattr(result, "__getitem__")
        if is_iterable and not is_one_value:
            self.tokens = iter(result)
        else:
            self._whole = _whole_answer(result)

    def row(self, token: Any) -> Row:
        self.has_begun = True
        if type(token) is str:  # nearly every token, so it has a short way
            self._checksum = crc32(token.encode("utf-8", "surrogatepass"), self._checksum)
            return token, (), NO_PARTS
        row = _as_row(token)
        self._checksum = crc32(_bytes_of(row[0]), self._checksum)
        return row

    def ending(self, returned: Any) -> Row:
        """A returned text is the answer, or else repeats the tokens, which must not go twice."""
        if self._whole is not None:
            return self._whole
        if returned is not None and not self.has_begun:
            return _whole_answer(returned)
        if not isinstance(returned, (str, bytes, Output)):
            return _whole_answer("")
        text, _, parts = _whole_answer(returned)
        if self._checksum == crc32(b""):  # the tokens had no text
            return text, (), parts
        if text and crc32(_bytes_of(text)) != self._checksum:
            raise bad_output(
                "the engine gave tokens, and then returned another text: "
                "give that as a token too, or return nothing"
            )
        return "", (), parts

    def close(self) -> None:
        """Let a generator run its `finally` blocks."""
        if hasattr(self.tokens, "close"):
            self.tokens.close()


def _as_row(token: Any, verb: str = "yielded") -> Row:
    if isinstance(token, (str, bytes)):
        return token, (), NO_PARTS
    if isinstance(token, Output) and isinstance(token.text, (str, bytes)):
        return row_of(token)
    if inspect.isawaitable(token) or inspect.isasyncgen(token):  # a decorator hid it at load
        raise bad_output(_NOT_ASYNC)
    wrong = token.text if isinstance(token, Output) else token
    raise bad_output(f"the engine {verb} {type(wrong).__name__}, not text as str, bytes or Output")


def _bytes_of(text: str | bytes) -> bytes:
    return text.encode("utf-8", "surrogatepass") if isinstance(text, str) else text


def _whole_answer(answer: Any) -> Row:
    if isinstance(answer, dict):
        answer = json.dumps(answer, ensure_ascii=False, allow_nan=False)
    row = _as_row(answer, "returned")
    text, token_ids, parts = row
    return row if is_last(row) else (text, token_ids, {**parts, "finish_reason": "stop"})


# On the runner's thread


class GeneratorEngine(Engine):
    """A step advances each request's generator once, so one that blocks holds up the others."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._answers: dict[str, Answer] = {}

    def add(self, request: Request) -> None:
        answer = Answer()
        answer.read(self._function(request))
        self._answers[request.id] = answer

    def step_rows(self) -> Step:
        step = []
        for request_id, answer in self._answers.items():
            try:
                try:
                    step.append((request_id, answer.row(next(answer.tokens))))
                except StopIteration as stop:
                    step.append((request_id, answer.ending(stop.value)))
            except (SystemExit, KeyboardInterrupt):
                raise
            except BaseException as error:
                step.append((request_id, error_row(error)))
        return step

    def remove(self, request_id: str) -> None:
        self._answers.pop(request_id).close()


# On a pool's thread


def _run(function: Function, takes_emit: bool, request: Request, emit: Emit) -> None:
    answer = Answer()

    def emit_token(token: Any) -> None:
        try:
            row = answer.row(token)
        except Exception as error:  # fail here, as the caller's thread may swallow what we raise
            emit(error_row(error))
            raise Aborted("the request is over") from error
        emit(row)

    result = function(request, emit=emit_token) if takes_emit else function(request)
    if takes_emit and (result is None or answer.has_begun):
        emit(answer.ending(result))
        return
    answer.read(result)
    try:
        while True:
            row = answer.row(next(answer.tokens))
            emit(row)
            if is_last(row):
                return
    except StopIteration as stop:
        emit(answer.ending(stop.value))
    finally:
        answer.close()


def _takes_emit(function: Function) -> bool:
    """Whether it has the form `model(request, emit)`. With a default, `emit` is its own affair."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False
    return any(each.name == "emit" and each.default is each.empty for each in parameters[1:])


# A batch at a time


def batched(function: F) -> F:
    """Mark a function that takes a list of requests and returns a whole answer for each."""
    refuse_async(function)

    @functools.wraps(function)
    def marked(*arguments: Any, **keywords: Any) -> Any:  # a bound method can't carry a mark
        return function(*arguments, **keywords)

    vars(marked)["_fdcomm_batched"] = True
    return cast(F, marked)


class BatchedEngine(Engine):
    """A step is one call of the function, and it ends every request."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._requests: dict[str, Request] = {}

    def add(self, request: Request) -> None:
        self._requests[request.id] = request

    def step_rows(self) -> Step:
        return self._answer(list(self._requests.values()))

    def remove(self, request_id: str) -> None:
        del self._requests[request_id]

    def _answer(self, requests: list[Request]) -> Step:
        """If a batch fails, try each of its requests alone, so that only the bad ones fail."""
        try:
            return self._call(requests)
        except BaseException as error:  # `blame_engine` passes an exit on, here or in the runner
            if len(requests) == 1:
                return [(requests[0].id, error_row(error))]
            blame_engine(error, *[request.id for request in requests])
        return [each for request in requests for each in self._answer([request])]

    def _call(self, requests: list[Request]) -> Step:
        result = self._function(list(requests))  # a copy, as the function may sort it
        if result is None or isinstance(result, (str, bytes, Output, Mapping, set)):
            raise bad_output(f"the engine returned {type(result).__name__}, not a list")
        answers = list(result)
        if len(answers) != len(requests):
            raise bad_output(f"the engine gave {len(answers)} answers to {len(requests)} requests")
        return [(request.id, _whole_answer(answer)) for request, answer in zip(requests, answers)]
