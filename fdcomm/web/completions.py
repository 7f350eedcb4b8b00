"""POST /v1/completions"""

from __future__ import annotations

from dataclasses import dataclass

from ..limits import Limits
from ..messages import Logprob, Output, Request
from .call import Call, Json, take_flag, take_prompts


@dataclass
class Completion(Call):
    route = "completions"
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    echo: bool = False

    def read(self, body: Json, limits: Limits) -> list[Request]:
        prompts, logprobs = take_prompts(body, "prompt"), body.pop("logprobs", False)
        self.echo = take_flag(body, "echo")
        template = self.read_generation(body, default_max_tokens=16)
        template.echo, template.logprobs = self.echo, None if logprobs is False else logprobs
        requests = self.fan_out(template, prompts, "prompt", limits)
        self.offsets = [] if template.logprobs is None else [0] * self.choices
        return requests

    def whole_choice(self, index: int, output: Output, elapsed: float) -> Json:
        return {**self.chunk_choice(index, output, elapsed), **self.token_id_fields(output)}

    def chunk_choice(self, index: int, output: Output, elapsed: float) -> Json:
        echoed = output.prompt if self.echo and output.prompt else {}
        choice = {
            "index": index,
            "text": echoed.get("text", "") + output.text,
            "logprobs": None,
            "finish_reason": output.finish_reason,
            "arrival_time": round(elapsed, 6),
        }
        if self.offsets:
            entries = echoed.get("logprobs", []) + (output.logprobs or [])
            offsets = []
            for entry in entries:
                offsets.append(self.offsets[index])
                self.offsets[index] += len(entry["token"])
            choice["logprobs"] = {
                "tokens": [entry["token"] for entry in entries],
                "token_logprobs": [entry["logprob"] for entry in entries],
                "top_logprobs": [_alternatives(entry) for entry in entries],
                "text_offset": offsets,
            }
        if output.reasoning is not None:
            choice["reasoning_content"] = output.reasoning
        if self.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def around_text(self, index: int, elapsed: float) -> tuple[str, str]:
        return (
            f'{{"index":{index},"text":',
            f',"logprobs":null,"finish_reason":null,"arrival_time":{elapsed:.6f}}}',
        )

    def opening_choice(self, index: int, first: Output) -> Json | None:
        if not self.return_token_ids:
            return None
        ids = (first.prompt or {}).get("token_ids", [])
        empty = {"index": index, "text": "", "logprobs": None, "finish_reason": None}
        return {**empty, "token_ids": ids, "prompt_token_ids": ids}


def _alternatives(entry: Logprob) -> Json | None:
    """The likeliest tokens and the chosen one. Two tokens can share a text, and then the likelier stands."""
    if entry["logprob"] is None:
        return None
    alternatives: Json = {}
    for token, logprob in (*entry["top"], (entry["token"], entry["logprob"])):
        alternatives.setdefault(token, logprob)
    return alternatives
