"""Every field of a call that changes the answer, and what fdcomm does with it.

The rows cover the request schemas of OpenAI, vLLM and FastDeploy for completions, chat and
embeddings. A field without a row, such as `user` or a name of the caller's own, reaches the engine
in `request.options` unchecked.
"""

from __future__ import annotations

from typing import Any, Callable, Collection, NamedTuple

from .errors import InvalidRequest

HONOURED = "honoured"  # by the endpoint or the runner, or it is a field of `Request`
NEEDS_CAPABILITY = "needs a capability"  # the runner refuses it unless the engine declares its name
NEEDS_TOOLS = "needs tools"  # the endpoint refuses it unless the engine declares `tools`
REFUSED = "refused"  # by the endpoint, whatever the engine declares
# An engine may read these without declaring them, so only one that declares `strict` refuses them.
WANTS_CAPABILITY = "wants a capability"


class Field(NamedTuple):
    rule: str
    neutral: tuple[Any, ...] = ()  # the values that ask for nothing, and so always pass

    def asks_for(self, value: Any) -> bool:
        return value is not None and value not in self.neutral


def _field(rule: str, *neutral: Any) -> Field:
    return Field(rule, neutral)


FIELDS = {
    # What to answer
    "model": _field(HONOURED),
    "prompt": _field(HONOURED),
    "prompt_token_ids": _field(HONOURED),
    "messages": _field(HONOURED),
    "input": _field(HONOURED),
    "suffix": _field(NEEDS_CAPABILITY, ""),
    "prompt_embeds": _field(WANTS_CAPABILITY),
    "completion_token_ids": _field(WANTS_CAPABILITY, []),
    "add_special_tokens": _field(WANTS_CAPABILITY),
    "truncate_prompt_tokens": _field(WANTS_CAPABILITY),
    # How a chat becomes a prompt
    "add_generation_prompt": _field(WANTS_CAPABILITY, True),
    "continue_final_message": _field(WANTS_CAPABILITY, False),
    "chat_template": _field(WANTS_CAPABILITY, ""),
    "chat_template_kwargs": _field(WANTS_CAPABILITY, {}),
    "disable_chat_template": _field(WANTS_CAPABILITY, False),
    "documents": _field(WANTS_CAPABILITY, []),
    # Sampling
    "n": _field(HONOURED),
    "temperature": _field(HONOURED),
    "top_p": _field(HONOURED),
    "seed": _field(HONOURED),
    "top_k": _field(NEEDS_CAPABILITY, 0, -1),
    "min_p": _field(NEEDS_CAPABILITY, 0),
    "frequency_penalty": _field(NEEDS_CAPABILITY, 0),
    "presence_penalty": _field(NEEDS_CAPABILITY, 0),
    "repetition_penalty": _field(NEEDS_CAPABILITY, 1),
    "logit_bias": _field(NEEDS_CAPABILITY, {}),
    "bad_words": _field(NEEDS_CAPABILITY, []),
    "bad_words_token_ids": _field(WANTS_CAPABILITY, []),
    "allowed_token_ids": _field(WANTS_CAPABILITY),
    "use_beam_search": _field(WANTS_CAPABILITY, False),
    "length_penalty": _field(WANTS_CAPABILITY, 1),
    "logits_processors": _field(WANTS_CAPABILITY, []),
    "logits_processors_args": _field(WANTS_CAPABILITY, {}),
    "vllm_xargs": _field(WANTS_CAPABILITY, {}),
    "watermarking": _field(WANTS_CAPABILITY, False),
    "best_of": _field(REFUSED, 1),
    # Where a reply ends
    "max_tokens": _field(HONOURED),
    "max_completion_tokens": _field(HONOURED),
    "stop": _field(HONOURED),
    "min_tokens": _field(NEEDS_CAPABILITY, 0, 1),
    "stop_token_ids": _field(NEEDS_CAPABILITY, []),
    "include_stop_str_in_output": _field(NEEDS_CAPABILITY, False),
    "ignore_eos": _field(WANTS_CAPABILITY, False),
    "add_stop_sequences": _field(WANTS_CAPABILITY, False, "", []),
    "repetition_detection": _field(WANTS_CAPABILITY),
    "response_max_tokens": _field(WANTS_CAPABILITY),
    # The form of its text
    "response_format": _field(NEEDS_CAPABILITY, {"type": "text"}),
    "guided_json": _field(NEEDS_CAPABILITY),
    "guided_regex": _field(NEEDS_CAPABILITY),
    "guided_choice": _field(NEEDS_CAPABILITY),
    "guided_grammar": _field(NEEDS_CAPABILITY),
    "guided_json_object": _field(WANTS_CAPABILITY, False),
    "structural_tag": _field(WANTS_CAPABILITY),
    "structured_outputs": _field(WANTS_CAPABILITY, {}),
    "skip_special_tokens": _field(WANTS_CAPABILITY, True),
    "spaces_between_special_tokens": _field(WANTS_CAPABILITY, True),
    "verbosity": _field(WANTS_CAPABILITY, "medium"),
    "moderation": _field(WANTS_CAPABILITY),
    "modalities": _field(REFUSED, ["text"]),
    "audio": _field(REFUSED),
    # Reasoning
    "reasoning_effort": _field(WANTS_CAPABILITY),
    "reasoning_max_tokens": _field(WANTS_CAPABILITY),
    "thinking_token_budget": _field(WANTS_CAPABILITY, -1),
    "enable_thinking": _field(WANTS_CAPABILITY),
    "include_reasoning": _field(WANTS_CAPABILITY, True),
    # Tools
    "tools": _field(NEEDS_TOOLS, []),
    "tool_choice": _field(NEEDS_TOOLS, "none", "auto"),
    "parallel_tool_calls": _field(NEEDS_TOOLS, True, False),  # without tools, neither asks anything
    "functions": _field(REFUSED, []),
    "function_call": _field(REFUSED, "none", "auto"),
    "web_search_options": _field(REFUSED),
    # What comes with the text
    "echo": _field(HONOURED),
    "logprobs": _field(HONOURED),
    "top_logprobs": _field(HONOURED),
    "return_token_ids": _field(HONOURED),
    "prompt_logprobs": _field(WANTS_CAPABILITY),
    "logprob_token_ids": _field(WANTS_CAPABILITY),
    "temp_scaled_logprobs": _field(WANTS_CAPABILITY, False),
    "top_p_normalized_logprobs": _field(WANTS_CAPABILITY, False),
    "include_draft_logprobs": _field(WANTS_CAPABILITY, False),
    "include_logprobs_decode_token": _field(WANTS_CAPABILITY, True),
    "return_tokens_as_token_ids": _field(WANTS_CAPABILITY, False),
    "return_prompt_text": _field(WANTS_CAPABILITY, False),
    # Streams
    "stream": _field(HONOURED),
    "stream_options": _field(HONOURED),
    "max_streaming_response_tokens": _field(HONOURED),
    # Embeddings
    "encoding_format": _field(HONOURED),
    "dimensions": _field(NEEDS_CAPABILITY),
    "normalize": _field(WANTS_CAPABILITY),
    "use_activation": _field(WANTS_CAPABILITY),
    "embed_dtype": _field(REFUSED, "float32"),
    "endianness": _field(REFUSED, "little", "native"),
}


def check_body(body: dict[str, Any], n: int, has_tools: Callable[[], bool]) -> None:
    """The endpoint's check. It takes the refused fields' neutral values out of `body`.

    `has_tools` says whether the engine declares `tools`. It is called only if the body needs them.
    """
    if body.get("best_of") == n:  # the best n of n are all of them
        del body["best_of"]
    for name, value in list(body.items()):
        field = FIELDS.get(name)
        if field is None:
            continue
        if field.rule == REFUSED:
            if field.asks_for(value):
                raise InvalidRequest(f"{name} is not supported", name)
            del body[name]
        elif field.rule == NEEDS_TOOLS and field.asks_for(value) and not has_tools():
            raise InvalidRequest(f"{name} is not supported by this engine", name)
    if not body.get("tools"):
        body.pop("tools", None)
        if body.get("tool_choice") in FIELDS["tool_choice"].neutral:
            del body["tool_choice"]


def check_options(options: dict[str, Any], capabilities: Collection[str]) -> list[str]:
    """The runner's check. Returns the options that pass although the engine may ignore them."""
    undeclared = []
    for name, value in options.items():
        field = FIELDS.get(name)
        if field is None or field.rule == HONOURED or not field.asks_for(value):
            continue
        capability = "tools" if field.rule == NEEDS_TOOLS else name
        if capability in capabilities:
            continue
        if field.rule == NEEDS_CAPABILITY or "strict" in capabilities:
            raise InvalidRequest(f"this engine can't honour {name}", name)
        undeclared.append(name)
    return undeclared
