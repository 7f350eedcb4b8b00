"""A FastDeploy engine deals in token ids alone. This is the way from text to ids, and back."""

from __future__ import annotations

from typing import Any, Protocol, Sequence

from ..engine.text import chat_ending, plain_chat
from ..errors import InvalidRequest
from ..messages import Request, require

LONGEST_CHARACTER = 16  # tokens that may pass without text before it counts as missing or broken

# Arguments of `apply_chat_template` itself. A caller must not set them as if they were variables:
# one of them replaces the template with the caller's own code.
_NOT_VARIABLES = {"chat_template", "conversation", "tokenize", "return_dict", "return_tensors"}


class Tokenizer(Protocol):
    def encode(self, text: str, /) -> Sequence[int]: ...
    def decode(self, token_ids: list[int], /) -> str: ...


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
    try:
        if not (has_template(tokenizer) and is_chat(request)):
            return encode(tokenizer, request.prompt)
        ending = chat_ending(request.options)
        # An older tokenizer may not know continue_final_message, so it is named only if true.
        arguments = {**_template_variables(request.options), "tokenize": False}
        arguments.setdefault("add_generation_prompt", ending["add_generation_prompt"])
        if ending["continue_final_message"]:
            arguments["continue_final_message"] = True
        text = tokenizer.apply_chat_template(request.messages, **arguments)
        return encode(tokenizer, text, bare=True)
    except InvalidRequest:
        raise
    except Exception as error:  # a template refuses a chat by raising
        cause = f"the tokenizer raised {type(error).__name__}: {error}"
        raise InvalidRequest(cause, "prompt") from None


def _template_variables(options: dict[str, Any]) -> dict[str, Any]:
    variables = options.get("chat_template_kwargs") or {}
    valid = type(variables) is dict and _NOT_VARIABLES.isdisjoint(variables)
    require(valid, "chat_template_kwargs", "an object of the template's own variables")
    names = [name for name in ("enable_thinking", "reasoning_effort") if name in options]
    return {**variables, **{name: options[name] for name in names if options[name] is not None}}


class Detokenizer:
    """Decodes a reply as it comes. A token's text depends on the tokens before it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode = tokenizer.decode
        self._context: list[int] = []  # the tokens of the latest text
        self.undecoded: list[int] = []

    def feed(self, ids: list[int], last: bool) -> str:
        self.undecoded += ids
        known = self._decode(self._context) if self._context else ""
        text = self._decode(self._context + self.undecoded)[len(known) :]
        is_partial = not text or text.endswith("\ufffd")
        if is_partial and not last and len(self.undecoded) < LONGEST_CHARACTER:
            return ""
        self._context = self.undecoded
        self.undecoded = []
        return text
