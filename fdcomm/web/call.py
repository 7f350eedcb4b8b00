"""What the API routes share: reading a body into engine requests, and the shape of a reply."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Callable, ClassVar

from ..errors import Error, InvalidRequest
from ..limits import ID_CHARS, Limits
from ..messages import Output, Request, Usage, is_number, new_id, require
from .body import Json as Json
from .body import take_flag, take_integer

if TYPE_CHECKING:
    from .reply import Reply

FAN_OUT = 4  # a call's requests may add up to this many times body_bytes


@dataclass
class Visit:
    """What a server tells the pipeline about one HTTP request, and learns of it for its log."""

    keepalive: float | None = None  # seconds of silence after which a stream gets a comment
    on_submitted: Callable[[], None] | None = None  # called once the engine has the requests
    id: str = ""  # the call's, once there is one
    usage: Usage | None = None  # once the reply is closed
    error: Error | None = None


@dataclass
class Call:
    """One API call. Its fields are all that formatting needs.

    They are also the `meta` of a resumable call, from which any worker makes the call again. An
    older worker refuses a field that it doesn't know, so the routes of this package gain none.
    """

    route: ClassVar[str]
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    is_chat: ClassVar[bool] = False
    has_arrival_time: ClassVar[bool] = False
    streams_chunks: ClassVar[bool] = True  # or else events of its own

    model: str
    id: str = ""
    created: int = field(default_factory=lambda: int(time.time()))
    choices: int = 1
    n: int = 1  # choices for each prompt
    stream: bool = False
    include_usage: bool = False
    resumable: bool = False
    tokens_per_event: int = 1
    return_token_ids: bool = False
    # How much of each choice was sent, if the route has to know: characters of a completion with
    # logprobs, or calls of a chat with tools. Event ids hold these, so a resumed stream has them.
    offsets: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        if len(self.model) > ID_CHARS:
            raise InvalidRequest(f"model must be at most {ID_CHARS} characters", "model")
        self.id = self.id or self.id_prefix + new_id()

    # Each route fills these in

    def read(self, body: Json, limits: Limits) -> list[Request]:
        """One request per choice. It takes the fields that it knows; the rest become options."""
        raise NotImplementedError

    def whole_choice(self, index: int, output: Output, elapsed: float) -> Json:
        raise NotImplementedError

    def chunk_choice(self, index: int, output: Output, elapsed: float) -> Json:
        raise NotImplementedError

    def before_text(self, index: int) -> str:
        """For an output of text alone: the JSON of `chunk_choice`, up to the text."""
        return ""

    def after_text(self) -> str:
        """The rest of it, but for any arrival time and the last brace. Empty if it takes more."""
        return ""

    def opening_choice(self, index: int, first: Output) -> Json | None:
        """What a stream says of a choice ahead of its first output."""
        return None

    # A layer's route may also fill these in

    def translate(self, body: Json) -> Json:
        """The body in the shape of a built-in route's, which is what the pipeline's steps know."""
        return body

    def own_name(self, param: str | None) -> str | None:
        """What the caller called a field of the translated body."""
        return param

    def own_reply(
        self, requests: list[Request], connected: Callable[[], bool], visit: Visit, limits: Limits
    ) -> Reply | None:
        """A reply that is not made of choices."""
        return None

    @classmethod
    def pages(cls, path: str) -> dict[str, Callable[..., Any]]:
        """By method, what answers /v1/ROUTE/PATH when given (pipeline, query, connected, visit)."""
        return {}

    def meta(self) -> Json:
        """What the engine keeps beside each choice of a resumable call."""
        return {
            "route": self.route,
            "call": {**vars(self), "offsets": list(self.offsets)},
            "fdcomm_choices": self.choices,  # so that the engine stops them all if one fails
        }

    # Reading

    def read_generation(self, body: Json, default_max_tokens: int | None) -> Request:
        """The fields that completions and chat share. What is left in `body` becomes options."""
        self.n = take_integer(body, "n", 1, 1, 128)
        self._read_streaming(body)
        self.return_token_ids = take_flag(body, "return_token_ids")
        if self.return_token_ids:
            body["return_token_ids"] = True  # so that the engine sends the prompt's ids back
        _check_ranges(body)
        stop = body.pop("stop", [])
        return Request(
            id=self.id,
            max_tokens=body.pop("max_tokens", default_max_tokens),
            temperature=body.pop("temperature", 1.0),
            top_p=body.pop("top_p", 1.0),
            seed=body.pop("seed", None),
            stop=[stop] if type(stop) is str else stop,
            options=body,
        )

    def _read_streaming(self, body: Json) -> None:
        self.stream = take_flag(body, "stream")
        self.resumable = take_flag(body, "resumable")
        require(self.stream or not self.resumable, "resumable", "used with stream")
        if "stream_options" in body:
            stream_options = body.pop("stream_options")
            require(type(stream_options) is dict, "stream_options", "an object")
            self.include_usage = take_flag(dict(stream_options), "include_usage")
        self.tokens_per_event = take_integer(body, "max_streaming_response_tokens", 1, 1, 65536)

    def fan_out(
        self, template: Request, prompts: list[Json], param: str, limits: Limits
    ) -> list[Request]:
        """`n` requests for each prompt, numbered as the reply's choices are."""
        self.choices = len(prompts) * self.n
        most = limits.max_resumable_choices if self.resumable else limits.max_choices
        if self.choices > most:
            culprit = "n" if self.n > 1 else param
            raise InvalidRequest(f"a call like this takes {most} choices at most", culprit)
        requests: list[Request] = []
        size = 0
        for prompt in prompts:
            fields = {**vars(template), **prompt, "id": choice_id(self.id, len(requests))}
            first = Request(**fields)
            first.check()
            if self.choices > 1:
                size += len(repr(first)) * self.n
            if size > FAN_OUT * limits.body_bytes:
                message = "the call is too large once it is repeated for each choice"
                raise InvalidRequest(message, param)
            requests.append(first)
            for sample in range(1, self.n):
                # With one seed, the samples would be equal.
                seed = None if first.seed is None else first.seed + sample
                requests.append(replace(first, id=choice_id(self.id, len(requests)), seed=seed))
        return requests

    # Writing

    def envelope(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}

    def whole(self, outputs: list[Output], usage: Json, elapsed: float) -> Json:
        choices = self.whole_choices(outputs, elapsed)
        return {**self.envelope(self.whole_object), "choices": choices, "usage": usage}

    def whole_choices(self, outputs: list[Output], elapsed: float) -> list[Json]:
        return [self.whole_choice(index, output, elapsed) for index, output in enumerate(outputs)]

    def token_id_fields(self, output: Output) -> Json:
        """For a whole reply, with `return_token_ids`."""
        if not self.return_token_ids:
            return {}
        return {
            "token_ids": prompt_ids(output) + output.token_ids,
            "prompt_token_ids": prompt_ids(output),
            "completion_token_ids": output.token_ids,
        }

    def total_usage(self, usages: list[Usage]) -> Json:
        prompt = 0
        completion = 0
        for index, usage in enumerate(usages):
            if index % self.n == 0:  # a prompt counts once, however many choices it has
                prompt += usage["prompt_tokens"]
            completion += usage["completion_tokens"]
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }


def choice_id(call_id: str, index: int) -> str:
    """The id of the engine request that makes a choice."""
    return f"{call_id}-{index}"


def prompt_ids(first: Output) -> list[int]:
    """The prompt's token ids, which come with a request's first output if they were asked for."""
    return (first.prompt or {}).get("token_ids", [])


def _check_ranges(body: Json) -> None:
    """OpenAI's own ranges and types, which are narrower than an engine's."""
    for name, value in body.items():
        if name == "temperature":
            require(is_number(value, 0, 2), name, "a number from 0 to 2")
        elif name in ("frequency_penalty", "presence_penalty"):
            require(is_number(value, -2, 2), name, "a number from -2 to 2")
        elif name == "user":
            require(type(value) is str, name, "a string")
        elif name == "ignore_eos":
            require(type(value) is bool, name, "true or false")
