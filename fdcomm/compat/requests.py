"""A `Request` as FastDeploy's dict, and back. Rules only.

Its engine expects what its API server would have done: ids, end tokens, a length that fits, and
positive sampling values. Its worker raises on some faults, and no fault gets an answer.
"""

from __future__ import annotations

import json
import re
import time
from dataclasses import dataclass
from typing import Any

from ..engine.base import RUNNER_OPTIONS
from ..errors import InvalidRequest
from ..messages import Prompt, Request, is_integer, is_list_of, is_number, require, without_nulls
from ..options import SHOWN_CHARS, is_harmless
from ..transport.wire import Fields
from .frames import OURS
from .settings import LARGEST, Settings
from .tokens import encode_prompt, has_template, is_chat

SEEDS = 922337203685477581
NEARLY_ZERO = 1e-5  # a temperature or a top_p below this means greedy decoding

# The fields of a `Request` that have a key of the same name.
_SHARED = (
    "prompt_token_ids",
    "messages",
    "max_tokens",
    "temperature",
    "top_p",
    "seed",
    "stop",
    "logprobs",
)

_OUR_FIELDS = ("echo", "headers", "group", "model")  # FastDeploy's engine reads none of these

# Options come from HTTP bodies, and a key such as `method` or `status` would turn a request into a
# command. So only the options named here stand at the top level.
_NUMBERS: dict[str, tuple[float, float, float]] = {  # each one's default, least and most
    "repetition_penalty": (1.0, 1e-6, 1e6),
    "frequency_penalty": (0.0, -2, 2),
    "presence_penalty": (0.0, -2, 2),
    "min_p": (0.0, 0, 1),
    "top_k": (0, -1, LARGEST),
    "min_tokens": (1, 0, LARGEST),
}
_GUIDES = (
    "response_format",  # which is sent as one of the others
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "guided_json_object",
    "structural_tag",
)
_PASSED_ON = ("stop_token_ids", "enable_thinking", "reasoning_max_tokens")
_HONOURED = {
    *(*_NUMBERS, *_PASSED_ON, *RUNNER_OPTIONS),
    *("dimensions", "add_generation_prompt", "continue_final_message"),
}
_TIMES = ("arrival_time", "preprocess_start_time", "preprocess_end_time")
_CHOICE_ID = re.compile(r"((?:cmpl|chatcmpl|embd)-[0-9a-f]{32})-([0-9]+)")  # the endpoint's


@dataclass
class RequestWriter:
    """Does the part of FastDeploy's API server, with what that reads from a model's files."""

    settings: Settings

    def wire_id(self, request_id: str) -> str:
        choice = _CHOICE_ID.fullmatch(request_id)
        return self.settings.id_separator.join(choice.groups()) if choice else request_id

    def write(self, request: Request) -> Fields:
        require(request.id.isprintable(), "id", "printable")
        options = without_nulls(request.options)
        message = {name: getattr(request, name) for name in _SHARED}
        changes = _sampling(options, request)
        if self.settings.guided_decoding:  # without it, some guides are ignored and others fatal
            changes.update(_guide(options))
        # An engine of fdcomm's undoes the changes, and so sees the request as it was made.
        as_made = {name: message.get(name, options.get(name)) for name in changes}
        message.update(changes)
        message["prompt_token_ids"] = request.prompt_token_ids or self._encode(request)
        self._fit(message)
        if request.embed:
            message["pooling_params"] = {"task": "embed", "dimensions": options.get("dimensions")}

        times = dict.fromkeys(_TIMES, time.time())
        message.update(times)  # early revisions look for them here, and later ones in `metrics`
        message.update(
            metrics=times,
            request_id=self.wire_id(request.id),
            prompt=None if is_chat(request) else request.prompt or None,
            seed=request.seed and request.seed % SEEDS,
            eos_token_ids=self.settings.eos_token_ids or None,
        )
        ours = {name: getattr(request, name) for name in _OUR_FIELDS}
        message[OURS] = {**ours, "options": options, "as_made": as_made}
        return without_nulls(message)  # some nulls make FastDeploy raise

    def refusal_of(self, request: Request) -> InvalidRequest | None:
        """The error for a request that FastDeploy's engine would not honour in full."""
        if request.echo and request.logprobs is not None:
            return InvalidRequest("a FastDeploy engine can't honour echo with logprobs", "echo")
        for name, value in request.options.items():
            is_guide = name in _GUIDES
            if name in _HONOURED or is_harmless(name, value):
                continue
            if name == "chat_template_kwargs" and has_template(self.settings.tokenizer):
                continue
            if not (is_guide and self.settings.guided_decoding):
                name = name[:SHOWN_CHARS]
                remedy = ", or if the engine has such a backend, give fdcomm --guided-decoding"
                cause = f"a FastDeploy engine can't honour {name}: leave it out"
                return InvalidRequest(cause + remedy if is_guide else cause, name)
        return None

    def prompt_of(self, request: Request, message: Fields) -> Prompt:
        """What the runner needs for echo and usage."""
        tokenizer = self.settings.tokenizer
        prompt: Prompt = {"token_ids": message.get("prompt_token_ids", [])}
        wants_text = request.echo or request.options.get("return_token_ids")
        if wants_text and tokenizer is not None and "prompt" not in message:
            prompt["text"] = tokenizer.decode(prompt["token_ids"])
        return prompt if prompt["token_ids"] else {}

    def _encode(self, request: Request) -> list[int] | None:
        if self.settings.tokenizer is not None:
            return encode_prompt(request, self.settings.tokenizer)
        # Only FastDeploy's engine needs end tokens, and text would make its worker raise.
        require(not self.settings.eos_token_ids, "prompt", "token ids, as there is no --tokenizer")
        return None

    def _fit(self, message: Fields) -> None:
        """Fill in `max_tokens`, or lower it, so that the reply ends within the model's length."""
        if message["prompt_token_ids"] is None:
            return
        length = len(message["prompt_token_ids"])
        message["prompt_token_ids_len"] = length
        if self.settings.max_model_len is None:
            return
        room = self.settings.max_model_len - length
        least = max(message["min_tokens"], 1)
        if room <= least:  # FastDeploy's own rule, which leaves one place spare
            raise InvalidRequest(
                f"a prompt of {length} tokens and a reply of {least} are too long for this model: "
                f"together they must be under {self.settings.max_model_len}",
                "messages" if message["messages"] else "prompt",
                "context_length_exceeded",
            )
        message["max_tokens"] = min(message["max_tokens"] or room, room)
        if "reasoning_max_tokens" in message:
            message["reasoning_max_tokens"] = min(message["reasoning_max_tokens"], room)


def _sampling(options: Fields, request: Request) -> Fields:
    """The options that FastDeploy has keys for, checked and in its terms."""
    taken = {name: options[name] for name in _PASSED_ON if name in options}
    for name, (default, least, most) in _NUMBERS.items():
        value = options.get(name, default)
        is_whole = type(default) is int
        valid = is_number(value, least, most) and (type(value) is int or not is_whole)
        require(valid, name, f"{'an integer' if is_whole else 'a number'} from {least} to {most}")
        taken[name] = value

    require(request.max_tokens != 0, "max_tokens", "1 or more in FastDeploy's dialect")
    max_tokens = request.max_tokens or LARGEST
    reasoning = taken.get("reasoning_max_tokens", 0)
    require(is_integer(reasoning, 0, max_tokens), "reasoning_max_tokens", "from 0 to max_tokens")
    stop_ids = taken.get("stop_token_ids", [])
    require(stop_ids == [] or is_list_of(stop_ids, int), "stop_token_ids", "a list of token ids")

    if request.temperature < NEARLY_ZERO:
        taken.update(temperature=1.0, top_k=1)
    if request.top_p < NEARLY_ZERO:
        taken.update(top_p=NEARLY_ZERO, top_k=1)

    # The worker obeys `reasoning_max_tokens` only if it is told that the model thinks.
    variables = options.get("chat_template_kwargs")
    if type(variables) is dict and "enable_thinking" in variables:
        taken.setdefault("enable_thinking", variables["enable_thinking"])
    if "reasoning_max_tokens" in taken:
        taken.setdefault("enable_thinking", True)
    return taken


def _guide_for(response_format: Any) -> Fields:
    """The key of FastDeploy's that says the same, if there is one."""
    kind = response_format.get("type") if type(response_format) is dict else None
    if kind == "json_object":
        return {"guided_json_object": True}
    if kind == "structural_tag":
        return {"structural_tag": json.dumps(response_format, default=str)}
    if kind == "json_schema":
        wrapper = response_format.get("json_schema")
        schema = wrapper.get("schema") if type(wrapper) is dict else None
        if type(schema) is dict:
            return {"guided_json": schema}
    return {}


def _guide(options: Fields) -> Fields:
    names = [name for name in _GUIDES if not is_harmless(name, options.get(name))]
    if len(names) > 1:
        raise InvalidRequest(f"{names[0]} can't be used with {names[1]}", names[0])
    if names != ["response_format"]:
        return {name: options[name] for name in names}
    guide = _guide_for(options["response_format"])
    require(bool(guide), "response_format", "a json_object, json_schema or structural_tag")
    return guide


# Reading

# FastDeploy's bookkeeping. Any other key is an option, which the engine must declare.
_NOT_OPTIONS = {
    *_SHARED,
    *_TIMES,
    # These steer or trace the message.
    *("request_id", "zmq_worker_pid", "dp_rank", "pooling_params", "ic_req_data", OURS),
    *("metrics", "collect_metrics", "trace_carrier", "trace_context"),
    # Its API server works these out.
    *("prompt", "prompt_tokens", "text_after_process", "prompt_token_ids_len"),
    *("need_prefill_tokens", "eos_token_ids", "stop_seqs_len", "mm_hashes"),
    # It acts on these itself.
    *("model", "n", "echo", "suffix", "top_logprobs", "max_completion_tokens", "encoding_format"),
    *("stream", "stream_options", "max_streaming_response_tokens", "return_token_ids"),
}
# That server has obeyed these in making the prompt's ids, and sets some on every request.
_SPENT_ON_THE_PROMPT = {
    *("chat_template", "chat_template_kwargs", "disable_chat_template", "add_generation_prompt"),
    *("continue_final_message", "add_special_tokens", "completion_token_ids"),
}


def read_request(message: Fields, tokenizer: Any) -> Request:
    """Raises InvalidRequest, or whatever a wrong type or the tokenizer causes."""
    ours = message.get(OURS) or {}
    changes = ours.get("as_made", {}) if ours else _undo_its_server(message)
    message = without_nulls({**message, **changes})

    given = {name: message[name] for name in _SHARED if message.get(name, []) != []}
    if isinstance(given.get("logprobs"), bool):  # as in a chat request
        given["logprobs"] = message.get("top_logprobs", 0) if given["logprobs"] else None
    given.update({name: ours.get(name) for name in _OUR_FIELDS})
    given.update(
        id=message["request_id"],
        embed="pooling_params" in message,
        options={**ours.get("options", {}), **_options_in(message)},
    )
    request = Request.of(message.get("prompt") or "", given)
    if tokenizer is not None and request.prompt_token_ids and not request.prompt:
        request.prompt = tokenizer.decode(request.prompt_token_ids)  # so any engine can read it
    if request.logprobs and not ours and tokenizer is None:
        raise InvalidRequest("to list other tokens' logprobs, give a --tokenizer", "logprobs")
    return request


def _undo_its_server(message: Fields) -> Fields:
    """The changes that make a message from FastDeploy's API server say what its caller meant."""
    changes: Fields = {}
    if message.get("top_k") == 1:
        changes.update(temperature=0.0, top_k=None)
        if message.get("top_p") == NEARLY_ZERO:
            changes["top_p"] = 0.0
    if message.get("prompt_token_ids") and not message.get("messages"):
        changes.update(dict.fromkeys(_SPENT_ON_THE_PROMPT))
        if message.get("reasoning_max_tokens") is None:  # the only thing that needs it now
            changes["enable_thinking"] = None
    changes.update(dict.fromkeys(_guide_for(message.get("response_format"))))  # it says both
    return changes


def _options_in(message: Fields) -> Fields:
    options = {name: value for name, value in message.items() if name not in _NOT_OPTIONS}
    if "stop_seqs_len" in message:
        # There is a padded row for each stop token, and then one for each stop string.
        rows = options.get("stop_token_ids", [])
        stop = message.get("stop", [])
        strings = 1 if isinstance(stop, str) else len(stop)
        options["stop_token_ids"] = [row[0] for row in rows[: max(len(rows) - strings, 0)]]
    if "pooling_params" in message:
        options.update(without_nulls(message["pooling_params"]))
        is_embedding = options.pop("task", "embed") == "embed"
        require(is_embedding, "task", "embed: fdcomm's engines give no other pooling")
    return options
