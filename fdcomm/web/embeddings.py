"""POST /v1/embeddings"""

from __future__ import annotations

import base64
import struct
from dataclasses import dataclass

from ..errors import EngineError
from ..limits import Limits
from ..messages import Output, Request, require
from .body import Json, take_flag, take_prompts
from .call import Call


@dataclass
class Embedding(Call):
    route = "embeddings"
    id_prefix = "embd-"

    encoding: str = "float"

    def read(self, body: Json, limits: Limits) -> list[Request]:
        prompts = take_prompts(body, "input")
        require({"prompt": ""} not in prompts, "input", "text that is not empty")
        require(not take_flag(body, "stream"), "stream", "false for embeddings")
        self.encoding = body.pop("encoding_format", "float")
        require(self.encoding in ("float", "base64"), "encoding_format", "float or base64")
        template = Request(self.id, embed=True, options=body)
        return self.fan_out(template, prompts, "input", limits)

    def whole(self, outputs: list[Output], usage: Json, elapsed: float) -> Json:
        tokens = usage["prompt_tokens"]
        return {
            **self.envelope("list"),
            "data": self.whole_choices(outputs, elapsed),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def whole_choice(self, index: int, output: Output, elapsed: float) -> Json:
        if output.embedding is None:
            raise EngineError("the engine gave no embedding")
        embedding = output.embedding if self.encoding == "float" else _base64(output.embedding)
        return {"object": "embedding", "index": index, "embedding": embedding}


def _base64(vector: list[float]) -> str:
    packed = struct.pack(f"<{len(vector)}f", *vector)
    return base64.b64encode(packed).decode()
