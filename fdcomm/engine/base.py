"""The interface between a model and the runner."""

from __future__ import annotations

import logging
from typing import Any, Collection, Iterable, Sequence

from ..errors import EngineError, Error, InvalidRequest, as_error, log_failure
from ..fields import check_options
from ..messages import Output, Prompt, Request, is_number, require, short_id
from .text import plain_chat

logger = logging.getLogger(__name__)

LOGGED_IDS = 8  # of a batch that fails together


class Engine:
    """A model that advances many requests together. Only the runner's thread calls it.

    The engine owns the tokenizer, the chat template and the end-of-sequence token. The runner owns
    `max_tokens`, stop strings, characters split over tokens, and usage.
    """

    # "logprobs", "embeddings", "tools", "retries", "strict", and names of options in `fields.py`
    capabilities: Collection[str] = ()

    def add(self, request: Request) -> Prompt | None:
        """Take a request in, or raise `InvalidRequest`.

        Return the prompt's `token_ids` and `text`, if there is a tokenizer, and its `logprobs` if
        the request asks for both echo and logprobs. To score a long prompt in pieces, return an
        empty list of `logprobs` and fill it in `step`, before the request's first output.

        Leave the heavy work to `step`: a prefill node adds each request twice, the first time only
        to count its tokens.
        """
        raise NotImplementedError

    def step(self) -> Iterable[Output]:
        """The next token of every request that has one, each as an `Output`.

        Its text may be bytes of UTF-8. A `finish_reason` or an `error` ends that request.
        """
        raise NotImplementedError

    def remove(self, request_id: str) -> None:
        """Forget a request. Called exactly once for each `add` that returned, however it ended."""
        raise NotImplementedError

    def has_room(self, request: Request) -> bool:
        """False leaves this request waiting, with those behind it, until others end.

        Say True to one that could never fit, and refuse it in `add`.
        """
        return True

    def export(self, request_id: str) -> tuple[Any, Sequence[Any]]:
        """For a prefill node: a request's state after its first token, as JSON data and buffers.

        The buffers are sent uncopied, after `remove`, so they must not be reused.
        """
        raise NotImplementedError

    def adopt(self, request: Request, state: Any, buffers: Sequence[memoryview]) -> None:
        """For a decode node: in place of `add`, go on from what `export` gave.

        The buffers are writable.
        """
        raise NotImplementedError

    def on_blocks(self, request_id: str, source: Sequence[int], destination: Sequence[int]) -> None:
        """For either node: the request's blocks in the prefill and the decode node's pools."""


def prepare(request: Request, capabilities: Collection[str]) -> list[str]:
    """Refuse what the engine can't do, and put a chat's messages into an empty `prompt`.

    Returns the names of the options that the engine gets although it may ignore them.
    """
    if request.logprobs is not None and "logprobs" not in capabilities:
        raise InvalidRequest("this engine can't give logprobs", "logprobs")
    if request.embed and "embeddings" not in capabilities:
        raise InvalidRequest("this engine can't give embeddings", "input")
    undeclared = check_options(request.options, capabilities)

    min_tokens = request.options.get("min_tokens") or 0
    require(is_number(min_tokens, 0, 2**63), "min_tokens", "an integer, 0 or more")
    if request.max_tokens is not None and min_tokens > max(request.max_tokens, 1):
        message = f"min_tokens must be at most max_tokens, which is {request.max_tokens}"
        raise InvalidRequest(message, "min_tokens")

    if request.messages and not request.prompt:
        request.prompt = plain_chat(request.messages, request.options)
    return undeclared


def is_scoring(prompt: Prompt | None) -> bool:
    """Whether `add` has left the prompt's logprobs for `step` to fill in."""
    return prompt is not None and prompt.get("logprobs") == [] and bool(prompt.get("token_ids"))


def blame_engine(error: BaseException, *request_ids: str) -> Error:
    """Log what the engine's code raised, and return the error for those requests' callers.

    `sys.exit()` and Ctrl-C are meant for the whole engine, so they are raised again.
    """
    if isinstance(error, (SystemExit, KeyboardInterrupt)):
        raise error
    is_refusal = isinstance(error, Error) and not isinstance(error, EngineError)
    if not is_refusal:
        names = [short_id(request_id) for request_id in request_ids[:LOGGED_IDS]]
        if len(request_ids) > LOGGED_IDS:
            names.append(f"and {len(request_ids) - LOGGED_IDS} more")
        log_failure(logger, f"the engine failed on {', '.join(names) or 'a request'}:", error)
    return as_error(error)
