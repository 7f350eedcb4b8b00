"""From the body of a response to that of a chat."""

from __future__ import annotations

from typing import Any

from ..errors import InvalidRequest
from ..messages import is_list_of, is_number, require, without_nulls
from ..web.body import Json, texts_of

_USE_CHAT = "it belongs to /v1/chat/completions"
# Each field that is refused, with the values that ask for nothing and what to do instead.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "conversation": ((), "use previous_response_id, or send all of its items in input"),
    "prompt": ((), "no template is stored, so send its text as instructions or input"),
    "truncation": (("disabled",), "shorten the input yourself"),
    "context_management": (([],), "shorten the input yourself"),
    "image": ((), "this endpoint makes only text and function calls"),
    "top_logprobs": ((0,), _USE_CHAT),
    "logprobs": ((False,), _USE_CHAT),
    "n": ((1,), _USE_CHAT),
    "messages": ((), "send them as input"),
    "prompt_token_ids": (([],), _USE_CHAT),
    "return_token_ids": ((False,), _USE_CHAT),
    "max_streaming_response_tokens": ((1,), _USE_CHAT),
    "suffix": (("",), "put any extra fields in the body itself"),
    "resumable": ((False,), "use background"),
}
_TEXT_PARTS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}
_ROLES = ("user", "assistant", "system", "developer")


def as_chat(body: Json, items: list[Json]) -> Json:
    """`items` is the whole conversation. A field that both APIs share, or neither knows, stays."""
    chat = {name: body[name] for name in body if name not in ("input", "previous_response_id")}
    _refuse_unsupported(chat)
    instructions = chat.pop("instructions", "")
    require(type(instructions) is str, "instructions", "a string")
    first = [{"role": "system", "content": instructions}] if instructions else []
    chat["messages"] = _messages(first + items)
    if "max_output_tokens" in chat:
        limit = chat.pop("max_output_tokens")
        require(is_number(limit, 0, 2**63), "max_output_tokens", "an integer, 0 or more")
        chat["max_tokens"] = limit
    if is_list_of(chat.get("tools"), dict):
        chat["tools"] = [_nested(tool) for tool in chat["tools"]]
    if type(chat.get("tool_choice")) is dict:
        chat["tool_choice"] = _nested(chat["tool_choice"])
    text = without_nulls(chat.pop("text", {}))
    require(text.keys() <= {"format", "verbosity"}, "text", "an object of format and verbosity")
    moved = {
        "response_format": _response_format(text.get("format")),
        "verbosity": text.get("verbosity"),
        "reasoning_effort": chat.pop("reasoning", {}).get("effort"),
    }
    return {**chat, **without_nulls(moved)}


def _refuse_unsupported(body: Json) -> None:
    for name, (neutral_values, advice) in _REFUSED.items():
        if name in body and body.pop(name) not in neutral_values:
            raise InvalidRequest(f"{name} is not supported: {advice}", name)
    # All else that `include` can name belongs to hosted tools, images or hidden reasoning.
    include = body.pop("include", [])
    require(type(include) is list, "include", "a list")
    if "message.output_text.logprobs" in include:
        raise InvalidRequest(f"include can't give logprobs: {_USE_CHAT}", "include")


def _nested(tool: Json) -> Json:
    """A function's fields stand beside its type here, and in an object of their own in a chat."""
    function = without_nulls(tool)
    return {"type": function.pop("type", None), "function": function}


def _response_format(text_format: Any) -> Json | None:
    if text_format is None:
        return None
    require(type(text_format) is dict, "text.format", "an object")
    schema = without_nulls(text_format)
    kind = schema.pop("type", None)
    if kind == "json_schema":
        return {"type": kind, "json_schema": schema}
    require(kind in ("text", "json_object"), "text.format", "text, json_object or json_schema")
    return {"type": kind}


# The input


def items_of(body: Json) -> list[Json]:
    given = body.get("input", [])
    if type(given) is str:
        return [{"role": "user", "content": given}]
    only_goes_on = given == [] and "previous_response_id" in body
    is_valid = only_goes_on or is_list_of(given, dict)
    require(is_valid, "input", "a string, or a list of at least one item")
    return list(given)


def _messages(items: list[Json]) -> list[Json]:
    messages: list[Json] = []
    for item in items:
        kind = kind_of(item)
        if kind == "message":
            role = item.get("role")
            require(role in _ROLES, "input", f"messages from one of {', '.join(_ROLES)}")
            content = texts_of(item.get("content"), "input", _TEXT_PARTS)
            if role == "assistant":
                _turn(messages)["content"] += content
            else:
                messages.append({"role": role, "content": content})
        elif kind == "function_call":
            _turn(messages).setdefault("tool_calls", []).append(_tool_call(item))
        elif kind == "function_call_output":
            content = texts_of(item.get("output"), "input", _TEXT_PARTS)
            call_id = string_in(item, "call_id")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
        elif kind != "reasoning":  # an earlier turn's reasoning is no part of a chat's history
            message = (
                f"input takes only messages, function calls and their outputs, not {kind!r:.40}"
            )
            raise InvalidRequest(message, "input")
    return [{**each, "content": "\n".join(each["content"])} for each in messages]


def kind_of(item: Json) -> object:
    if item.get("type") is not None:
        return item["type"]
    is_only_an_id = "id" in item and "role" not in item
    return "item_reference" if is_only_an_id else "message"


def _turn(messages: list[Json]) -> Json:
    """In a chat, one assistant's message holds all of a turn's text and calls."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _tool_call(item: Json) -> Json:
    function = {"name": string_in(item, "name"), "arguments": string_in(item, "arguments")}
    return {"id": string_in(item, "call_id"), "type": "function", "function": function}


def string_in(item: Json, name: str) -> str:
    value = item.get(name)
    if type(value) is not str:
        raise InvalidRequest(f"an item of input needs a string as its {name}", "input")
    return value
