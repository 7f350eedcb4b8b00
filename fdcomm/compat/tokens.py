"""A FastDeploy engine deals in token ids alone. This is the way from text to ids, and back.

A tokenizer has `encode(text)`, which gives ids, and `decode(ids)`, which gives text.
"""

from __future__ import annotations

from typing import Any

from ..engine.text import chat_ending, plain_chat
from ..errors import InvalidRequest
from ..messages import Request, require, without_nulls

LONGEST_CHARACTER = 16  # tokens that may pass without text before it counts as missing or broken

# Arguments of `apply_chat_template` itself. A caller must not set them as if they were variables:
# one of them replaces the template with the caller's own code.
_NOT_VARIABLES = {"chat_template", "conversation", "tokenize", "return_dict", "return_tensors"}


def encode(tokenizer: Any, text: str, bare: bool = False) -> list[int]:
    """`bare` leaves out the start token that a Hugging Face tokenizer puts before every text."""
    arguments = {"add_special_tokens": False} if bare else {}
    try:
        encoded = tokenizer.encode(text, **arguments)
    except TypeError:
        encoded = tokenizer.encode(text)
    return [int(token) for token in getattr(encoded, "ids", encoded)]


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))  # as a Hugging Face tokenizer may


def is_chat(request: Request) -> bool:
    """The runner has put a chat's plain form in `prompt`, unless the caller gave a prompt too."""
    messages = request.messages
    return messages is not None and request.prompt == plain_chat(messages, request.options)


def encode_prompt(request: Request, tokenizer: Any) -> list[int]:
    is_templated = has_template(tokenizer) and is_chat(request)
    arguments = _template_arguments(request.options) if is_templated else {}
    text = request.prompt
    try:
        if is_templated:
            text = tokenizer.apply_chat_template(request.messages, tokenize=False, **arguments)
        ids = encode(tokenizer, text, bare=is_templated)
    except Exception as error:  # a template refuses a chat by raising
        cause = f"the tokenizer raised {type(error).__name__}: {error}"
        raise InvalidRequest(cause, "prompt") from None
    require(bool(ids), "prompt", "at least one token in FastDeploy's dialect")
    return ids


def _template_arguments(options: dict[str, Any]) -> dict[str, Any]:
    variables = options.get("chat_template_kwargs") or {}
    valid = type(variables) is dict and _NOT_VARIABLES.isdisjoint(variables)
    require(valid, "chat_template_kwargs", "an object of the template's own variables")
    ending = chat_ending(options)
    if not ending["continue_final_message"]:  # an older tokenizer may not know it
        del ending["continue_final_message"]
    given = {name: options.get(name) for name in ("enable_thinking", "reasoning_effort")}
    return {**ending, **variables, **without_nulls(given)}


class Detokenizer:
    """Decodes a reply as it comes. A token's text depends on the tokens before it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._context: list[int] = []  # the tokens of the latest text
        self.undecoded: list[int] = []

    def feed(self, ids: list[int], last: bool) -> str:
        self.undecoded += ids
        known = self._tokenizer.decode(self._context) if self._context else ""
        text: str = self._tokenizer.decode(self._context + self.undecoded)[len(known) :]
        is_partial = not text or text.endswith("\ufffd")
        if is_partial and not last and len(self.undecoded) < LONGEST_CHARACTER:
            return ""
        self._context = self.undecoded
        self.undecoded = []
        return text
