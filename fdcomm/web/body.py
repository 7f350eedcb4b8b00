"""Taking fields out of a request's body. Each function checks what it takes."""

from __future__ import annotations

from typing import Any, Dict

from ..errors import InvalidRequest
from ..limits import JSON_DEPTH
from ..messages import is_integer, is_list_of, must_be, require, without_nulls

Json = Dict[str, Any]

_INTEGER_FIELDS = {
    "n",
    "max_tokens",
    "max_completion_tokens",
    "min_tokens",
    "seed",
    "logprobs",
    "top_logprobs",
    "top_k",
    "max_streaming_response_tokens",
}
# The fields whose text an engine may tokenise.
_TEXT_FIELDS = {"prompt", "suffix", "input", "messages", "tools", "chat_template_kwargs", "stop"}


def respell(given: Json) -> Json:
    """Turn other ways of saying a field into the usual one."""
    body = without_nulls(given)
    if type(body.get("suffix")) is dict:  # where older FastDeploy clients put their extras
        for name, value in without_nulls(body.pop("suffix")).items():
            body.setdefault("return_token_ids" if name == "training" else name, value)
    for name, value in body.items():
        if name in _TEXT_FIELDS:
            body[name] = _with_whole_characters(value)
        elif name in _INTEGER_FIELDS and type(value) is float and abs(value) < 2**53:
            # Some languages write every number with a point.
            body[name] = int(value) if value.is_integer() else value
    return body


def _with_whole_characters(value: Any, depth: int = JSON_DEPTH) -> Any:
    """Put U+FFFD for half of an emoji, as JavaScript cuts it: no engine can encode that."""
    if type(value) is str and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if depth == 0:  # it will be refused for its depth
        return value
    if type(value) is list and not is_list_of(value, int):
        return [_with_whole_characters(item, depth - 1) for item in value]
    if type(value) is dict:
        return {
            _with_whole_characters(name): _with_whole_characters(item, depth - 1)
            for name, item in value.items()
        }
    return value


def take_flag(body: Json, name: str) -> bool:
    value = body.pop(name, None)
    if value is not None and type(value) is not bool:
        raise must_be(name, "true or false")
    return bool(value)


def take_integer(body: Json, name: str, default: int, least: int, most: int) -> int:
    value: int = body.pop(name, default)
    if value is not default and not is_integer(value, least, most):
        raise must_be(name, f"an integer from {least} to {most}")
    return value


def texts_of(content: Any, param: str, text_keys: dict[str, str]) -> list[str]:
    """A message's content. `text_keys` says where each type of part has its text."""
    if type(content) is str:
        return [content]
    has_parts = content == [] or is_list_of(content, dict)
    require(has_parts, param, "items whose content is a string or a list of text parts")
    for part in content:
        kind = part.get("type")
        if type(kind) is not str or kind not in text_keys:
            message = f"only text parts are taken, not {kind!r:.40}: send what it says as text"
            raise InvalidRequest(message, param)
        require(type(part.get(text_keys[kind])) is str, param, "parts whose text is a string")
    return [part[text_keys[part["type"]]] for part in content]


def take_prompts(body: Json, name: str) -> list[Json]:
    """A string, strings, token ids or lists of them. Returns each as the field of a request."""
    given = body.pop(name, None)
    if type(given) is str:
        return [{"prompt": given}]
    if is_list_of(given, str):
        return [{"prompt": text} for text in given]
    shapes = "a string, a list of strings, a list of token ids or a list of such lists"
    return _id_prompts(given, name, shapes)


def take_id_prompts(body: Json) -> list[Json]:
    """FastDeploy's `prompt_token_ids`, which take the place of any other prompt. Often none."""
    given = body.pop("prompt_token_ids", [])
    if given == []:
        return []
    body.pop("prompt", None)
    body.pop("messages", None)
    return _id_prompts(given, "prompt_token_ids", "a list of token ids or a list of such lists")


def _id_prompts(given: Any, name: str, shapes: str) -> list[Json]:
    prompts = given if is_list_of(given, list) else [given]
    for ids in prompts:
        require(is_list_of(ids, int) and min(ids) >= 0, name, f"{shapes}, and no list empty")
    return [{"prompt_token_ids": ids} for ids in prompts]
