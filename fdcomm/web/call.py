"""What the API routes share: reading a body into engine requests, and the shape of a reply."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Dict

from ..errors import InvalidRequest
from ..limits import ID_CHARS, Limits
from ..messages import Output, Request, Usage, is_integer, is_list_of, is_number, new_id, require

Json = Dict[str, Any]

# Fields that no engine can honour through this endpoint, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}
_INTEGERS = {
    "n", "max_tokens", "max_completion_tokens", "seed", "logprobs", "top_logprobs", "top_k",
    "max_streaming_response_tokens",
}  # fmt: skip
FAN_OUT = 4  # a call's requests may add up to this many times body_bytes


@dataclass
class Call:
    """One API call. Its fields are all that formatting needs, so they are the `meta` of a resumable one."""

    route: ClassVar[str]
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    opens_together: ClassVar[bool] = False  # every choice's opening comes before any text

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
    offsets: list[int] = field(
        default_factory=list
    )  # characters sent of each choice, if a route counts them

    def __post_init__(self) -> None:
        require(len(self.model) <= ID_CHARS, "model", f"at most {ID_CHARS} characters")
        self.id = self.id or f"{self.id_prefix}-{new_id()}"

    # Each route fills these in

    def read(self, body: Json, limits: Limits) -> list[Request]:
        """One request per choice. It takes the fields that it knows out of `body`; the rest are options."""
        raise NotImplementedError

    def whole_choice(self, index: int, output: Output, elapsed: float) -> Json:
        raise NotImplementedError

    def chunk_choice(self, index: int, output: Output, elapsed: float) -> Json:
        raise NotImplementedError

    def around_text(self, index: int, elapsed: float) -> tuple[str, str]:
        """For an output of text alone: the JSON of `chunk_choice` before the text, and after it."""
        raise NotImplementedError

    def opening_choice(self, index: int, first: Output) -> Json | None:
        """What a stream says of a choice ahead of its first output."""
        return None

    # Reading

    def read_generation(self, body: Json, default_max_tokens: int | None) -> Request:
        """The fields that completions and chat share. Call it last: what is left becomes the options."""
        self.n = take_integer(body, "n", 1, 1, 128)
        self.stream = take_flag(body, "stream")
        self.resumable = take_flag(body, "resumable")
        require(self.stream or not self.resumable, "resumable", "used with stream")
        stream_options = body.pop("stream_options", {})
        require(type(stream_options) is dict, "stream_options", "an object")
        self.include_usage = take_flag(dict(stream_options), "include_usage")
        self.tokens_per_event = take_integer(body, "max_streaming_response_tokens", 1, 1, 65536)
        self.return_token_ids = take_flag(body, "return_token_ids")
        for name, neutral in (*_UNSUPPORTED.items(), ("best_of", (1, self.n))):
            if name in body and body.pop(name) not in neutral:
                raise InvalidRequest(f"{name} is not supported", name)
        require(is_number(body.get("temperature", 1), 0, 2), "temperature", "a number from 0 to 2")
        for name in ("frequency_penalty", "presence_penalty"):
            require(is_number(body.get(name, 0), -2, 2), name, "a number from -2 to 2")
        require(type(body.get("user", "")) is str, "user", "a string")
        require(type(body.get("ignore_eos", False)) is bool, "ignore_eos", "true or false")
        stop = body.pop("stop", [])
        template = Request(
            id=self.id,
            max_tokens=body.pop("max_tokens", default_max_tokens),
            temperature=body.pop("temperature", 1.0),
            top_p=body.pop("top_p", 1.0),
            seed=body.pop("seed", None),
            stop=[stop] if type(stop) is str else stop,
            options=body,
        )
        if self.return_token_ids:
            body["return_token_ids"] = True
        return template

    def fan_out(
        self, template: Request, prompts: list[Json], param: str, limits: Limits
    ) -> list[Request]:
        """`n` requests for each prompt, numbered as the reply's choices are."""
        self.choices = len(prompts) * self.n
        most = limits.max_resumable_choices if self.resumable else limits.max_choices
        if self.choices > most:
            raise InvalidRequest(
                f"a call like this takes {most} choices at most", "n" if self.n > 1 else param
            )
        requests: list[Request] = []
        size = 0
        for prompt in prompts:
            first = Request(**{**vars(template), **prompt, "id": f"{self.id}-{len(requests)}"})
            first.check()
            size += len(repr(first)) * self.n if self.choices > 1 else 0
            if size > FAN_OUT * limits.body_bytes:
                raise InvalidRequest(
                    "the call is too large once it is repeated for each choice", param
                )
            requests.append(first)
            for sample in range(1, self.n):
                seed = (
                    None if first.seed is None else first.seed + sample
                )  # or the choices would be equal
                requests.append(replace(first, id=f"{self.id}-{len(requests)}", seed=seed))
        return requests

    # Writing

    def envelope(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}

    def whole(self, outputs: list[Output], usage: Json, elapsed: float) -> Json:
        choices = [
            self.whole_choice(index, output, elapsed) for index, output in enumerate(outputs)
        ]
        return {**self.envelope(self.whole_object), "choices": choices, "usage": usage}

    def token_id_fields(self, output: Output) -> Json:
        """For a whole reply, with `return_token_ids`."""
        if not self.return_token_ids:
            return {}
        prompt_ids = (output.prompt or {}).get("token_ids", [])
        ids = {"prompt_token_ids": prompt_ids, "completion_token_ids": output.token_ids}
        return {"token_ids": prompt_ids + output.token_ids, **ids}

    def total_usage(self, usages: list[Usage]) -> Json:
        prompt = sum(
            usage["prompt_tokens"] for usage in usages[:: self.n]
        )  # each prompt counts once
        completion = sum(usage["completion_tokens"] for usage in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }


def respell(body: Json) -> None:
    """Turn other ways of saying a field into the usual one."""
    if type(body.get("suffix")) is dict:  # where older FastDeploy clients put their extras
        for name, value in body.pop("suffix").items():
            if value is not None:
                body.setdefault("return_token_ids" if name == "training" else name, value)
    for name, value in body.items():
        if type(value) is float and name in _INTEGERS and value.is_integer() and abs(value) < 2**53:
            body[name] = int(value)  # some languages write every number with a point


def take_flag(body: Json, name: str) -> bool:
    value = body.pop(name, None)
    require(value is None or type(value) is bool, name, "true or false")
    return bool(value)


def take_integer(body: Json, name: str, default: int, least: int, most: int) -> int:
    value: int = body.pop(name, default)
    if not is_integer(value, least, most):
        raise InvalidRequest(f"{name} must be an integer from {least} to {most}", name)
    return value


def take_prompts(body: Json, name: str) -> list[Json]:
    """A string, strings, token ids or lists of them, as fields of requests."""
    given = body.pop(name, None)
    prompts = [given] if type(given) is str or is_list_of(given, int) else given
    if is_list_of(prompts, str):
        return [{"prompt": prompt} for prompt in prompts]
    valid = is_list_of(prompts, list) and all(
        is_list_of(ids, int) and min(ids) >= 0 for ids in prompts
    )
    require(
        valid,
        name,
        "a string, a list of strings, a list of token ids or a list of such lists, and no list empty",
    )
    return [{"prompt_token_ids": ids} for ids in prompts]
