"""What goes to an engine and what comes back."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, fields
from typing import Any, Sequence, TypedDict

from .errors import Error, InvalidRequest
from .limits import ID_CHARS, JSON_DEPTH, STOP_CHARS, STOP_STRINGS


class Logprob(TypedDict):
    token: str
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: list[Any]  # [token, logprob] pairs, likeliest first


class Prompt(TypedDict, total=False):
    """The prompt as the engine read it."""

    text: str
    token_ids: list[int]
    logprobs: list[Logprob]


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int


def new_id() -> str:
    """128 random bits: whoever knows an id can read a kept result."""
    return os.urandom(16).hex()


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

    @classmethod
    def of(cls, prompt: str | Sequence[int] | Request, given: dict[str, Any]) -> Request:
        """Build a checked request. None means absent, and unknown names become options."""
        if isinstance(prompt, Request):
            if not given and type(prompt.stop) is list:
                prompt.check()
                return prompt
            given = {**vars(prompt), **given}
        elif isinstance(prompt, (list, tuple)):
            given = {"prompt_token_ids": list(prompt), **given}
        else:
            given = {"prompt": prompt, **given}
        given = {name: value for name, value in given.items() if value is not None}
        request = cls(**{name: given.pop(name) for name in _REQUEST_FIELDS if name in given})
        if isinstance(request.stop, (str, tuple)):
            request.stop = [request.stop] if isinstance(request.stop, str) else list(request.stop)
        if isinstance(request.options, dict):
            request.options = {**request.options, **given}
        request.check()
        return request

    def check(self) -> None:
        """Raise InvalidRequest, naming the first field that an engine could trip over."""
        require(
            type(self.id) is str and 0 < len(self.id) <= ID_CHARS,
            "id",
            f"1 to {ID_CHARS} characters",
        )
        require(isinstance(self.prompt, str), "prompt", "a string or a list of token ids")
        ids, messages = self.prompt_token_ids, self.messages
        require(
            ids is None or (is_list_of(ids, int) and min(ids) >= 0),
            "prompt",
            "a list of token ids, 0 or more",
        )
        require(
            messages is None or (is_list_of(messages, dict) and is_shallow(messages)),
            "messages",
            "objects",
        )
        require(
            self.max_tokens is None or is_integer(self.max_tokens, 0),
            "max_tokens",
            "an integer, 0 or more",
        )
        require(is_number(self.temperature, 0, 1e6), "temperature", "a number, 0 or more")
        require(is_number(self.top_p, 0, 1), "top_p", "a number from 0 to 1")
        require(
            self.seed is None or is_integer(self.seed, -(2**63), 2**64), "seed", "a 64-bit integer"
        )
        require(
            self.stop == [] or is_list_of(self.stop, str), "stop", "a string or a list of strings"
        )
        if len(self.stop) > STOP_STRINGS or any(len(stop) > STOP_CHARS for stop in self.stop):
            raise InvalidRequest(
                f"stop takes {STOP_STRINGS} strings of {STOP_CHARS} characters at most", "stop"
            )
        require(
            self.logprobs is None or is_integer(self.logprobs, 0, 20),
            "logprobs",
            "an integer from 0 to 20",
        )
        require(type(self.echo) is bool, "echo", "true or false")
        require(type(self.embed) is bool, "embed", "true or false")
        require(self.handoff is None or type(self.handoff) is dict, "handoff", "an object")
        require(type(self.options) is dict, "options", "an object")
        for name, value in self.options.items():
            require(is_shallow(value), name, f"nested at most {JSON_DEPTH} deep")

    def count_prompt(self) -> int:
        """The prompt's length where no tokenizer says better: its ids, or its words."""
        return len(self.prompt_token_ids or self.prompt.split())


_REQUEST_FIELDS = [each.name for each in fields(Request)]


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
    # The client fills these in: the output's place in its request, and how many were merged into it.
    # A count of 0 marks an ending that comes alone, as a timeout does; only callbacks see those.
    seq: int = field(default=0, compare=False)
    count: int = field(default=1, compare=False)


def merge(outputs: Sequence[Output]) -> Output:
    """Join consecutive outputs of one request. Parts that can't be joined come from the last."""
    return Output(**{
        **vars(outputs[-1]),
        "text": "".join([output.text for output in outputs]),
        "token_ids": [token for output in outputs for token in output.token_ids],
        "logprobs": [entry for output in outputs for entry in output.logprobs or ()] or None,
        "reasoning": "".join([output.reasoning or "" for output in outputs]) or None,
        "prompt": outputs[0].prompt,
        "seq": outputs[0].seq,
        "count": sum([output.count for output in outputs]),
    })  # fmt: skip


def require(holds: bool, param: str, what: str) -> None:
    if not holds:
        raise InvalidRequest(f"{param} must be {what}", param)


# These compare types exactly, because to isinstance() True is an integer.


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
