"""A `Request` as FastDeploy's dict, and back."""

from __future__ import annotations

import time
from typing import Any

from ..engine.base import SHAPING_OPTIONS
from ..engine.text import plain_chat
from ..errors import InvalidRequest
from ..messages import Request, is_integer, is_list_of, is_number, require
from ..transport.wire import Message
from .settings import Tokenizer

# What FastDeploy has no key for travels under this one, which it ignores.
OURS = "fdcomm"

# Options come from HTTP bodies, and a key such as `method` or `status` would turn a request into a
# command. So only these stand at the top level. FastDeploy never answers a request that it can't
# parse, so its numbers are checked here: each has a default, a least value and a greatest.
_NUMBERS: dict[str, tuple[float, float, float]] = {
    "repetition_penalty": (1.0, 1e-6, 1e6), "frequency_penalty": (0.0, -2, 2), "presence_penalty": (0.0, -2, 2),
    "min_p": (0.0, 0, 1), "top_k": (0, -1, 2**31), "min_tokens": (1, 0, 2**31),
}  # fmt: skip
_GUIDES = (
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "guided_json_object",
    "structural_tag",
)
_PASSED_ON = ("stop_token_ids", "enable_thinking", "reasoning_max_tokens", *_GUIDES)
# These change the answer, and would have no effect on a FastDeploy engine. Each has the values that ask for nothing.
_IGNORED: dict[str, tuple[Any, ...]] = {
    **{name: neutral for name, neutral in SHAPING_OPTIONS.items() if name not in _PASSED_ON},
    **dict.fromkeys((
        "ignore_eos", "chat_template", "chat_template_kwargs", "add_stop_sequences", "bad_words_token_ids",
        "prompt_logprobs", "temp_scaled_logprobs", "top_p_normalized_logprobs", "logits_processors_args",
        "truncate_prompt_tokens",
    ), (False, "", [], {})),
}  # fmt: skip
_SEEDS = 922337203685477581
_FIELDS = (
    "prompt_token_ids",
    "messages",
    "max_tokens",
    "temperature",
    "top_p",
    "seed",
    "stop",
    "logprobs",
)
# FastDeploy's API server acts on these itself, or they only steer the message.
_NOT_OPTIONS = (
    "request_id", "zmq_worker_pid", "prompt", "prompt_token_ids_len", "metrics", "arrival_time", "n", "echo",
    "stream", "suffix", "top_logprobs", "stop_seqs_len", "pooling_params", OURS, *_FIELDS,
)  # fmt: skip


def token_ids(tokenizer: Any, text: str, bare: bool = False) -> list[int]:
    """`bare` leaves out the start token that a Hugging Face tokenizer puts before every text."""
    try:
        encoded = (
            tokenizer.encode(text, add_special_tokens=False) if bare else tokenizer.encode(text)
        )
    except TypeError:
        encoded = tokenizer.encode(text)
    return [int(token) for token in getattr(encoded, "ids", encoded)]


def eos_ids(tokenizer: Tokenizer | None) -> list[int]:
    eos = getattr(tokenizer, "eos_token_id", None)
    return [] if eos is None else list(eos) if isinstance(eos, (list, tuple)) else [eos]


def refuse_ignored(request: Request, tokenizer: Tokenizer | None) -> None:
    """Raise if the request asks for something that neither a FastDeploy engine nor our client would do."""
    for name, value in request.options.items():
        honoured = name == "dimensions" and request.embed
        if name in _IGNORED and value is not None and value not in _IGNORED[name] and not honoured:
            raise InvalidRequest(f"a FastDeploy engine can't honour {name}", name)
    if request.echo and request.logprobs is not None:
        raise InvalidRequest(
            "a FastDeploy engine can't honour echo with logprobs: the prompt's are not read", "echo"
        )
    if request.echo and request.prompt_token_ids and not (request.prompt or tokenizer):
        raise InvalidRequest("echo of token ids needs a tokenizer (--tokenizer)", "echo")


def to_dict(request: Request, wire_id: str, tokenizer: Tokenizer | None) -> Message:
    require(request.max_tokens != 0, "max_tokens", "1 or more in FastDeploy's dialect")
    options = {name: value for name, value in request.options.items() if value is not None}
    stop_ids = options.get("stop_token_ids", [])
    require(stop_ids == [] or is_list_of(stop_ids, int), "stop_token_ids", "a list of token ids")
    message = {name: getattr(request, name) for name in _FIELDS}
    message["seed"] = request.seed and request.seed % _SEEDS
    for name, (default, least, most) in _NUMBERS.items():
        value = message[name] = options.pop(name, default)
        valid = (
            is_integer(value, int(least), int(most))
            if type(default) is int
            else is_number(value, least, most)
        )
        require(
            valid,
            name,
            f"{'an integer' if type(default) is int else 'a number'} from {least} to {most}",
        )
    require(
        message["min_tokens"] <= (request.max_tokens or 2**31), "min_tokens", "at most max_tokens"
    )
    reasoning = options.get("reasoning_max_tokens", 0)
    require(
        is_integer(reasoning, 0, request.max_tokens or 2**31),
        "reasoning_max_tokens",
        "from 0 to max_tokens",
    )
    guides = [name for name in _GUIDES if name in options]
    if len(guides) > 1:
        raise InvalidRequest(f"{guides[1]} can't be used with {guides[0]}", guides[1])
    message.update({name: options.pop(name) for name in _PASSED_ON if name in options})
    if request.embed:
        message["pooling_params"] = {"task": "embed", "dimensions": options.pop("dimensions", None)}
    ids = request.prompt_token_ids or (tokenizer and _tokenize(request, tokenizer))
    now = time.time()
    times = {"arrival_time": now, "preprocess_start_time": now, "preprocess_end_time": now}
    message.update(
        times,  # where early revisions look for them
        metrics=times,
        request_id=wire_id,
        prompt=request.prompt or None,
        prompt_token_ids=ids,
        prompt_token_ids_len=ids and len(ids),
        eos_token_ids=eos_ids(tokenizer) or None,
    )
    message[OURS] = {"echo": request.echo, "options": options}
    return {
        name: value for name, value in message.items() if value is not None
    }  # some nulls make it raise


def _tokenize(request: Request, tokenizer: Any) -> list[int]:
    try:
        if request.prompt or not request.messages:
            ids = token_ids(tokenizer, request.prompt)
        elif getattr(tokenizer, "chat_template", None):  # as a Hugging Face tokenizer has
            text = tokenizer.apply_chat_template(
                request.messages, tokenize=False, add_generation_prompt=True
            )
            ids = token_ids(tokenizer, text, bare=True)
        else:
            ids = token_ids(tokenizer, plain_chat(request.messages))
    except Exception as error:
        raise InvalidRequest(
            f"the tokenizer raised {type(error).__name__}: {error}", "prompt"
        ) from None
    require(bool(ids), "prompt", "at least one token in FastDeploy's dialect")
    return ids


def from_dict(message: Message, tokenizer: Tokenizer | None) -> Request:
    """Raises InvalidRequest, or whatever a wrong type or the tokenizer causes."""
    message = {name: value for name, value in message.items() if value is not None}
    ours = message.get(OURS, {})
    options = {name: value for name, value in message.items() if name not in _NOT_OPTIONS}
    given = {name: message[name] for name in _FIELDS if message.get(name, []) != []}
    if isinstance(given.get("logprobs"), bool):  # as in a chat request
        given["logprobs"] = message.get("top_logprobs", 0) if given["logprobs"] else None
    if (
        "stop_seqs_len" in message
    ):  # a padded row for each stop token, then one for each stop string
        rows, stop = options.get("stop_token_ids", []), given.get("stop", [])
        strings = 1 if isinstance(stop, str) else len(stop)
        options["stop_token_ids"] = [row[0] for row in rows[: max(len(rows) - strings, 0)]]
    if "pooling_params" in message:
        options.update(
            {name: value for name, value in message["pooling_params"].items() if value is not None}
        )
        require(
            options.get("task", "embed") == "embed",
            "task",
            "embed: fdcomm's engines give no other pooling",
        )
    for name in ("guided_json_object", "structural_tag"):  # under the name that the runner checks
        if options.get(name):
            options.setdefault("response_format", {"type": name.replace("guided_", "")})
    given.update(id=message["request_id"], embed="pooling_params" in message, echo=ours.get("echo"))
    prompt = message.get("prompt", "")
    request = Request.of(prompt or "", {**given, "options": {**ours.get("options", {}), **options}})
    if tokenizer and request.prompt_token_ids and not request.prompt:
        request.prompt = tokenizer.decode(request.prompt_token_ids)
    return request
