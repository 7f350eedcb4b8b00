"""The interface between a model and the runner."""

from __future__ import annotations

from typing import Any, Collection, Iterable, Sequence

from ..errors import InvalidRequest
from ..messages import Output, Prompt, Request

# Options that change the answer, each with the values that don't. An engine gets one with any other
# value only if its `capabilities` name it, so none is ever ignored in silence.
SAMPLING_OPTIONS: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "min_tokens": (0, 1),
}
SHAPING_OPTIONS: dict[str, tuple[Any, ...]] = {
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "dimensions": (),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "bad_words": ([],),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
}
_NEUTRAL = {**SAMPLING_OPTIONS, **SHAPING_OPTIONS}


class Engine:
    """A model that advances many requests together. Only the runner's thread calls it.

    The engine owns the tokenizer, the chat template and the end-of-sequence token. The runner owns
    `max_tokens`, stop strings, characters split over tokens, and usage.
    """

    capabilities: Collection[str] = ()  # "logprobs", "embeddings", and names of options above

    def add(self, request: Request) -> Prompt | None:
        """Take a request in, or raise `InvalidRequest`.

        Return the prompt's `token_ids` and `text`, if there is a tokenizer, and its `logprobs` if
        the request asks for both echo and logprobs. Leave the heavy work to `step`: a prefill node
        adds each request twice, the first time only to count its tokens.
        """
        raise NotImplementedError

    def step(self) -> Iterable[Output]:
        """The next token of every request that has one, each as an `Output`.

        Its text may be bytes of UTF-8. A `finish_reason` or an `error` ends that request.
        """
        raise NotImplementedError

    def remove(self, request_id: str) -> None:
        """Forget a request. Called exactly once for each `add` that returned, however it ended."""
        raise NotImplementedError

    def has_room(self, request: Request) -> bool:
        """False leaves this request waiting, with those behind it, until others end.

        Say True to one that could never fit, and refuse it in `add`.
        """
        return True

    def export(self, request_id: str) -> tuple[Any, Sequence[Any]]:
        """For a prefill node: a request's state after its first token, as JSON data and buffers.

        The buffers are sent uncopied, after `remove`, so they must not be reused.
        """
        raise NotImplementedError

    def adopt(self, request: Request, state: Any, buffers: Sequence[memoryview]) -> None:
        """For a decode node: in place of `add`, go on from what `export` gave. The buffers are writable."""
        raise NotImplementedError

    def on_blocks(self, request_id: str, source: Sequence[int], destination: Sequence[int]) -> None:
        """For either node: the request's blocks in the prefill node's pool, and in the decode node's."""


def check_capabilities(request: Request, capabilities: Collection[str]) -> None:
    if request.logprobs is not None and "logprobs" not in capabilities:
        raise InvalidRequest("this engine can't give logprobs", "logprobs")
    if request.embed and "embeddings" not in capabilities:
        raise InvalidRequest("this engine can't give embeddings", "input")
    for name, value in request.options.items():
        if (
            name in _NEUTRAL
            and value is not None
            and value not in _NEUTRAL[name]
            and name not in capabilities
        ):
            raise InvalidRequest(f"this engine can't honour {name}", name)
