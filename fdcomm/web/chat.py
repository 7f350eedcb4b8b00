"""POST /v1/chat/completions"""

from __future__ import annotations

from typing import Any

from ..errors import InvalidRequest
from ..limits import Limits
from ..messages import Output, Request, is_integer, is_list_of, require
from .call import Call, Json, take_flag, take_integer

ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class Chat(Call):
    route = "chat/completions"
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    opens_together = True  # OpenAI's client fails if choice 1 appears before choice 0

    def read(self, body: Json, limits: Limits) -> list[Request]:
        messages = body.pop("messages", None)
        require(is_list_of(messages, dict), "messages", "a list of at least one message")
        wants_logprobs, alternatives = (
            take_flag(body, "logprobs"),
            take_integer(body, "top_logprobs", 0, 0, 20),
        )
        require(wants_logprobs or not alternatives, "top_logprobs", "used with logprobs")
        require(not take_flag(body, "echo"), "echo", "false in a chat")
        if "max_completion_tokens" in body:
            body["max_tokens"] = body.pop("max_completion_tokens")
            require(
                is_integer(body["max_tokens"], 0), "max_completion_tokens", "an integer, 0 or more"
            )
        template = self.read_generation(body, default_max_tokens=None)
        template.logprobs = alternatives if wants_logprobs else None
        return self.fan_out(
            template, [{"messages": [_plain(message) for message in messages]}], "messages", limits
        )

    def whole_choice(self, index: int, output: Output, elapsed: float) -> Json:
        choice = self.chunk_choice(index, output, elapsed)
        message = {"role": "assistant", "content": "", **choice.pop("delta")}
        return {**choice, "message": message, **self.token_id_fields(output)}

    def chunk_choice(self, index: int, output: Output, elapsed: float) -> Json:
        delta = {"content": output.text} if output.text or output.finish_reason is None else {}
        if output.reasoning is not None:
            delta["reasoning_content"] = output.reasoning
        choice: Json = {
            "index": index,
            "delta": delta,
            "logprobs": None,
            "finish_reason": output.finish_reason,
        }
        if output.logprobs is not None:
            entries = [
                {
                    **_token(entry["token"], entry["logprob"]),
                    "top_logprobs": [_token(*pair) for pair in entry["top"]],
                }
                for entry in output.logprobs
            ]
            choice["logprobs"] = {"content": entries}
        if self.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def around_text(self, index: int, elapsed: float) -> tuple[str, str]:
        return f'{{"index":{index},"delta":{{"content":', '},"logprobs":null,"finish_reason":null}'

    def opening_choice(self, index: int, first: Output) -> Json:
        delta = {"role": "assistant", "content": ""}
        choice: Json = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        if self.return_token_ids:  # the choices of a chat share one prompt
            choice["token_ids"] = choice["prompt_token_ids"] = (first.prompt or {}).get(
                "token_ids", []
            )
        return choice


def _plain(message: Json) -> Json:
    """The message with its content as one string."""
    require(
        message.get("role") in ROLES, "messages", f"objects whose role is one of {', '.join(ROLES)}"
    )
    content: Any = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    if is_list_of(content, dict):
        for part in content:
            require(type(part.get("type")) is str, "messages", "made of parts that have a type")
            if part["type"] != "text":
                raise InvalidRequest(
                    f"messages take only text parts, not {part['type']!r:.40}", "messages"
                )
            require(
                type(part.get("text")) is str, "messages", "made of parts whose text is a string"
            )
        content = "".join(part["text"] for part in content)
    require(
        type(content) is str,
        "messages",
        "objects whose content is a string or a list of text parts",
    )
    return {
        **{name: value for name, value in message.items() if value is not None},
        "content": content,
    }


def _token(text: str, logprob: float | None) -> Json:
    return {"token": text, "logprob": logprob, "bytes": list(text.encode(errors="replace"))}
