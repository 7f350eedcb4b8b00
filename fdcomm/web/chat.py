"""POST /v1/chat/completions"""

from __future__ import annotations

from typing import ClassVar

from ..errors import InvalidRequest
from ..limits import Limits
from ..messages import Logprob, Output, Request, is_list_of, require, without_nulls
from .body import Json, take_flag, take_id_prompts, take_integer, texts_of
from .call import Call, choice_id, prompt_ids
from .chunks import ChunkFormatter
from .formatter import Formatter
from .tools import check_tools, checked_delta

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_TEXT_PARTS = {"text": "text", "refusal": "refusal"}


class Chat(Call):
    route = "chat/completions"
    id_prefix = "chatcmpl-"
    reply_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    template = ('{"index":%d,"delta":{"content":', '},"logprobs":null,"finish_reason":null')
    is_chat = True
    field_names: ClassVar = {"prompt": "messages"}

    def read(self, body: Json, limits: Limits) -> list[Request]:
        prompt = _take_prompt(body)
        logprobs = _take_logprobs(body)
        check_tools(body)
        require(not take_flag(body, "echo"), "echo", "false in a chat")
        fields = self.read_generation(body, default_max_tokens=None)
        fields["logprobs"] = logprobs
        requests = self.fan_out(fields, [prompt], limits)
        if "tools" in body:
            self.offsets = [0] * self.choices
        return requests

    def formatter(self, limits: Limits) -> Formatter:
        return ChunkFormatter(self) if self.stream else super().formatter(limits)

    def whole_reply(self, outputs: list[Output], usage: Json, elapsed: float) -> Json:
        reply = super().whole_reply(outputs, usage, elapsed)
        for choice, output in zip(reply["choices"], outputs):
            message = {"role": "assistant", "content": "", "refusal": None, **choice.pop("delta")}
            if output.tool_calls:
                message["content"] = output.text or None
                for tool_call in message["tool_calls"]:
                    del tool_call["index"]
            if self.return_token_ids:
                message["prompt_token_ids"] = prompt_ids(output)
            choice["message"] = message
        return reply

    def choice(self, index: int, output: Output, elapsed: float) -> Json:
        delta: Json = {}
        choice: Json = {"index": index, "delta": delta, "logprobs": None}
        is_only_text = output.finish_reason is None and not output.tool_calls
        if output.text or is_only_text:
            delta["content"] = output.text
        if output.reasoning is not None:
            delta["reasoning_content"] = output.reasoning
        if output.tool_calls:
            delta["tool_calls"] = [self._tool_delta(index, each) for each in output.tool_calls]
        ends_in_calls = output.finish_reason == "stop" and self.offsets and self.offsets[index]
        choice["finish_reason"] = "tool_calls" if ends_in_calls else output.finish_reason
        if output.logprobs is not None:
            scored = [_scored(entry) for entry in output.logprobs]
            choice["logprobs"] = {"content": scored, "refusal": None}
        if self.return_token_ids:
            choice["token_ids"] = output.token_ids
            delta["completion_token_ids"] = output.token_ids  # where FastDeploy's clients look
        return choice

    def _tool_delta(self, index: int, given: Json) -> Json:
        calls_so_far = self.offsets[index] if self.offsets else None  # if tools were offered
        delta = checked_delta(given, choice_id(self.id, index), calls_so_far)
        if self.offsets and "id" in delta:
            self.offsets[index] += 1
        return delta

    def opening(self, index: int, first: Output) -> Json:
        delta: Json = {"role": "assistant", "content": ""}
        if self.return_token_ids:
            delta["prompt_token_ids"] = prompt_ids(first)  # of any choice, since they share one
        return {**super().opening(index, first), "delta": delta}


def _take_prompt(body: Json) -> Json:
    messages = body.pop("messages", None)
    id_prompts = take_id_prompts(body)
    if id_prompts:
        require(len(id_prompts) == 1, "prompt_token_ids", "one list of token ids in a chat")
        return id_prompts[0]
    require(is_list_of(messages, dict), "messages", "a list of at least one message")
    return {"messages": [_plain(message) for message in messages]}


def _take_logprobs(body: Json) -> int | None:
    wanted = take_flag(body, "logprobs")
    alternatives = take_integer(body, "top_logprobs", 0, 0, 20)
    require(wanted or not alternatives, "top_logprobs", "used with logprobs")
    return alternatives if wanted else None


def _plain(message: Json) -> Json:
    """The message with its content as one string."""
    role = message.get("role")
    if role not in ROLES:
        raise InvalidRequest(f"a message's role must be one of {', '.join(ROLES)}", "messages")
    content = message.get("content")
    if content is None and role in ("assistant", "function"):
        content = ""
    if type(content) is not str:
        require(content != [], "messages", "items whose list of parts is not empty")
        content = "\n".join(texts_of(content, "messages", _TEXT_PARTS))
    if role == "developer":  # OpenAI's newer name for it, which few chat templates know
        role = "system"
    return {**without_nulls(message), "role": role, "content": content}


def _scored(entry: Logprob) -> Json:
    chosen = _token(entry["token"], entry["logprob"], entry.get("bytes"))
    # An alternative is only a text, so it has bytes of its own only if it is the chosen token.
    alternatives = [
        chosen if [text, logprob] == [entry["token"], entry["logprob"]] else _token(text, logprob)
        for text, logprob in entry["top"]
    ]
    return {**chosen, "top_logprobs": alternatives}


def _token(text: str, logprob: float | None, own_bytes: list[int] | None = None) -> Json:
    """A token that is part of a character has no true text, so the engine gives its bytes."""
    if own_bytes is None:
        own_bytes = list(text.encode(errors="replace"))
    return {"token": text, "logprob": logprob, "bytes": own_bytes}
