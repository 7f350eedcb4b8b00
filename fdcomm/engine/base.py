"""The interface between a model and the runner."""

from __future__ import annotations

import logging
from typing import Collection, Iterable

from ..errors import (
    Aborted,
    EngineError,
    Error,
    InvalidRequest,
    Overloaded,
    Timeout,
    Unavailable,
    as_error,
    copy_of,
)
from ..messages import Output, Prompt, Request, is_integer, require, short_id
from ..options import check_request
from ..rows import Step, row_of
from .text import plain_chat

logger = logging.getLogger(__name__)

LOGGED_IDS = 8  # of a batch that fails together
RUNNER_OPTIONS = ("include_stop_str_in_output", "return_token_ids")  # it obeys them for any engine
_PASSING_ERRORS = (Overloaded, Unavailable, Timeout, Aborted)  # they are no fault of an engine's


class Engine:
    """A model that advances many requests together. Only the runner's thread calls it.

    The engine owns the tokenizer, the chat template and the end-of-sequence token. The runner owns
    `max_tokens`, stop strings, characters split over tokens, and usage.
    """

    # "token_ids", "logprobs", "embeddings", "tools", "retries", and the options that it reads
    capabilities: Collection[str] = ()

    def add(self, request: Request) -> Prompt | None:
        """Take a request in, or raise `InvalidRequest`. Leave the heavy work to `step`.

        Return the prompt's `token_ids` and `text`, if there is a tokenizer, and its `logprobs` if
        the request asks for both echo and logprobs. To score a long prompt in pieces, return an
        empty list of `logprobs` and fill it in `step`, before the request's first output.
        """
        raise NotImplementedError

    def step(self) -> Iterable[Output]:
        """The next token of every request that has one, each as an `Output`.

        Its text may be bytes of UTF-8. A `finish_reason` or an `error` ends that request.
        """
        raise NotImplementedError

    def step_rows(self) -> Step:
        """What the runner calls. A function's engine overrides it, and makes no `Output`."""
        return [(output.request_id, row_of(output)) for output in self.step()]

    def remove(self, request_id: str) -> None:
        """Forget a request. Called exactly once for each `add` that returned, however it ended."""
        raise NotImplementedError

    def has_room(self, request: Request) -> bool:
        """False leaves this request waiting, with those behind it, until others end.

        Say True to one that could never fit, and refuse it in `add`.
        """
        return True

    def close(self) -> None:
        """Called when the runner stops, after the last `remove`."""


def prepare(request: Request, capabilities: Collection[str]) -> None:
    """Refuse what the engine can't do, and put a chat's messages into an empty `prompt`."""
    check_request(request, (*capabilities, *RUNNER_OPTIONS))

    min_tokens = request.options.get("min_tokens") or 0
    require(is_integer(min_tokens, 0), "min_tokens", "an integer, 0 or more")
    if request.max_tokens is not None and min_tokens > max(request.max_tokens, 1):
        message = f"min_tokens must be at most max_tokens, which is {request.max_tokens}"
        raise InvalidRequest(message, "min_tokens")

    if request.messages and not request.prompt:
        request.prompt = plain_chat(request.messages, request.options)


def is_scoring(prompt: Prompt | None) -> bool:
    """Whether `add` has left the prompt's logprobs for `step` to fill in."""
    return prompt is not None and prompt.get("logprobs") == [] and bool(prompt.get("token_ids"))


def blame_engine(error: BaseException, *request_ids: str) -> Error:
    """Log what the engine's code raised, and return the error for those requests' callers.

    `sys.exit()` and Ctrl-C are meant for the whole engine, so they are raised again.
    """
    if isinstance(error, (SystemExit, KeyboardInterrupt)):
        raise error
    if isinstance(error, _PASSING_ERRORS):
        passed_on = copy_of(as_error(error))
        # One that was raised may come from a call that the engine made, and quote its secrets.
        # With its type as its code, the endpoint logs its message and doesn't show it.
        if error.__traceback__ is not None:
            passed_on.code = type(passed_on).__name__
        return passed_on
    if isinstance(error, InvalidRequest):
        return as_error(error)
    names = [short_id(request_id) for request_id in request_ids[:LOGGED_IDS]]
    if len(request_ids) > LOGGED_IDS:
        names.append(f"and {len(request_ids) - LOGGED_IDS} more")
    logger.error("the engine failed on %s", ", ".join(names) or "no request", exc_info=error)
    return as_error(error if isinstance(error, EngineError) else as_engine_fault(error))


def as_engine_fault(cause: BaseException) -> BaseException:
    """Turn an error of fdcomm's into an `EngineError`, whose text HTTP callers don't see."""
    if not isinstance(cause, Error):
        return cause
    name = type(cause).__name__
    error = EngineError(f"{name}: {cause}", code=name)
    error.__cause__ = cause
    return error
