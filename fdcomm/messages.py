"""What goes to an engine and what comes back."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, fields
from operator import itemgetter
from typing import Any, Sequence, TypedDict

from .errors import Error, InvalidRequest
from .limits import ID_CHARS, JSON_DEPTH, STOP_CHARS, STOP_STRINGS

# Ids

_RANDOM_PART = re.compile(r"([0-9A-Fa-f]{8})(?:-?[0-9A-Fa-f]){24}")


def new_id() -> str:
    """128 random bits: whoever knows an id can read a kept result."""
    return os.urandom(16).hex()


def short_id(request_id: str) -> str:
    """An id as a log may show it: only the first 8 of its random characters."""
    shown, random_parts = _RANDOM_PART.subn(itemgetter(1), request_id)
    if random_parts:
        return shown
    # An id of the user's own making may be a name. If it is long enough to be a secret, it is cut.
    return request_id if len(request_id) <= 20 else request_id[:12]


# Requests

SLICE_CHARS = 65536


@dataclass
class Request:
    id: str = field(default_factory=new_id)
    prompt: str = ""
    prompt_token_ids: list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    stop: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives to list beside each token
    echo: bool = False  # send the prompt back with the first output
    embed: bool = False  # answer with an embedding, not with text
    handoff: dict[str, Any] | None = None  # the other node of a prefill/decode pair
    headers: dict[str, str] = field(default_factory=dict)  # the caller's, for tracing
    said: list[int] | None = None  # on a retry, the token ids that the caller has already
    group: str | None = None  # names the one call that it is a choice of; those take one turn
    model: str | None = None  # only an engine of this name may run it

    def __post_init__(self) -> None:
        if self.seed == -1:  # how llama.cpp's and vLLM's callers ask for a random one
            self.seed = None

    @classmethod
    def of(cls, prompt: str | Sequence[int] | Request, given: dict[str, Any]) -> Request:
        """Build a checked request. None means absent, and unknown names become options."""
        if isinstance(prompt, Request) and not given and type(prompt.stop) is list:
            prompt.check()
            return prompt

        if isinstance(prompt, Request):
            known = dict(vars(prompt))
        elif isinstance(prompt, (list, tuple)):
            known = {"prompt_token_ids": list(prompt)}
        else:
            known = {"prompt": prompt}
        options = {}
        for name, value in given.items():
            if name in _KEYWORDS:
                known[name] = value
            elif value is not None:
                options[name] = value

        request = cls(**without_nulls(known))
        if isinstance(request.stop, str):
            request.stop = [request.stop]
        elif isinstance(request.stop, tuple):
            request.stop = list(request.stop)
        if isinstance(request.options, dict):
            request.options = {**request.options, **options}
        request.check()
        return request

    def check(self) -> None:
        """Raise InvalidRequest, naming the first field that an engine could trip over."""
        if type(self.id) is not str or not 0 < len(self.id) <= ID_CHARS:
            raise must_be("id", f"1 to {ID_CHARS} characters")
        if not isinstance(self.prompt, str):
            raise must_be("prompt", "a string or a list of token ids")
        if self.prompt_token_ids is not None:
            valid = is_list_of(self.prompt_token_ids, int) and min(self.prompt_token_ids) >= 0
            require(valid, "prompt", "a list of token ids, 0 or more")
        if self.messages is not None:
            valid = is_list_of(self.messages, dict) and is_shallow(self.messages)
            require(valid, "messages", "objects")
        if self.max_tokens is not None and not is_integer(self.max_tokens, 0):
            raise must_be("max_tokens", "an integer, 0 or more")
        if not is_number(self.temperature, 0, 1e6):
            raise must_be("temperature", "a number, 0 or more")
        if not is_number(self.top_p, 0, 1):
            raise must_be("top_p", "a number from 0 to 1")
        if self.seed is not None:
            require(is_integer(self.seed, -(2**63), 2**64), "seed", "a 64-bit integer")
        if self.stop != []:
            require(is_list_of(self.stop, str), "stop", "a string or a list of strings")
            if len(self.stop) > STOP_STRINGS or max(map(len, self.stop)) > STOP_CHARS:
                most = f"{STOP_STRINGS} strings of {STOP_CHARS} characters"
                raise InvalidRequest(f"stop takes {most} at most", "stop")
        if self.logprobs is not None:
            require(is_integer(self.logprobs, 0, 20), "logprobs", "an integer from 0 to 20")
        if type(self.echo) is not bool:
            raise must_be("echo", "true or false")
        if type(self.embed) is not bool:
            raise must_be("embed", "true or false")
        if self.handoff is not None:
            valid = type(self.handoff) is dict and is_shallow(self.handoff)
            require(valid, "handoff", "an object")
        if self.headers != {}:
            valid = type(self.headers) is dict and is_list_of(list(self.headers.values()), str)
            require(valid, "headers", "an object of strings")
        if self.said not in (None, []):
            require(is_list_of(self.said, int), "said", "a list of token ids")
        if self.group is not None:
            valid = type(self.group) is str and len(self.group) <= ID_CHARS
            require(valid, "group", f"at most {ID_CHARS} characters")
        if self.model is not None:
            require(type(self.model) is str, "model", "a string")
        if type(self.options) is not dict:
            raise must_be("options", "an object")
        for name, value in self.options.items():
            if not is_shallow(value):
                raise must_be(name, f"nested at most {JSON_DEPTH} deep")

    def count_prompt(self) -> int:
        """The prompt's length where no tokenizer says better: its ids, or its words."""
        return len(self.prompt_token_ids or ()) or count_words(self.prompt)


def count_words(text: str) -> int:
    """In slices, as a list of all the words would take ten times the text's memory."""
    words = len(text[:SLICE_CHARS].split())
    for start in range(SLICE_CHARS, len(text), SLICE_CHARS):
        words += len(text[start : start + SLICE_CHARS].split())
        if not (text[start - 1].isspace() or text[start].isspace()):
            words -= 1  # the cut went through it
    return words


_KEYWORDS = {each.name for each in fields(Request)}


# Outputs


class _Scored(TypedDict):
    token: str
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: list[Any]  # [token, logprob] pairs, likeliest first


class Logprob(_Scored, total=False):
    bytes: list[int]  # the token's own, for one that is only part of a character


class Prompt(TypedDict, total=False):
    """The prompt as the engine read it."""

    text: str
    token_ids: list[int]
    logprobs: list[Logprob]


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int


@dataclass
class Output:
    """One token of one request. A `finish_reason` or an `error` makes it the last."""

    request_id: str
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list[Logprob] | None = None
    reasoning: str | None = None
    embedding: list[float] | None = None
    usage: Usage | None = None
    prompt: Prompt | None = None
    extra: Any = None  # the user's own JSON data
    error: Error | None = None
    # The client fills in these two: the output's number in its request, and how many outputs were
    # merged into it. A count of 0 marks an ending that comes alone, as a timeout does.
    seq: int = field(default=0, compare=False)
    count: int = field(default=1, compare=False)
    tool_calls: list[dict[str, Any]] | None = None  # OpenAI's stream deltas


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


# Checks. They compare types exactly, because to isinstance() True is an integer.


def is_integer(value: Any, least: int, most: int = 2**63) -> bool:
    return type(value) is int and least <= value <= most


def is_number(value: Any, least: float, most: float) -> bool:
    return (type(value) is int or isinstance(value, float)) and least <= value <= most


def is_list_of(value: Any, kind: type) -> bool:
    """True for a list that has items, all of this type."""
    return type(value) is list and set(map(type, value)) == {kind}


def is_shallow(value: Any, depth: int = JSON_DEPTH) -> bool:
    if not isinstance(value, (dict, list, tuple)):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(is_shallow(item, depth - 1) for item in items)


def require(holds: bool, param: str, what: str) -> None:
    if not holds:
        raise must_be(param, what)


def must_be(param: str, what: str) -> InvalidRequest:
    return InvalidRequest(f"{param} must be {what}", param)
