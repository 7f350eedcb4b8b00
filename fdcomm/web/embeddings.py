"""POST /v1/embeddings"""

from __future__ import annotations

import base64
import struct
from dataclasses import dataclass

from ..errors import EngineError
from ..limits import Limits
from ..messages import Output, Request, require
from .call import Call, Json, take_flag, take_prompts


@dataclass
class Embedding(Call):
    route = "embeddings"
    id_prefix = "embd"

    encoding: str = "float"

    def read(self, body: Json, limits: Limits) -> list[Request]:
        prompts = take_prompts(body, "input")
        require({"prompt": ""} not in prompts, "input", "text that is not empty")
        require(not take_flag(body, "stream"), "stream", "false for embeddings")
        self.encoding = body.pop("encoding_format", "float")
        require(self.encoding in ("float", "base64"), "encoding_format", "float or base64")
        return self.fan_out(Request(self.id, embed=True, options=body), prompts, "input", limits)

    def whole(self, outputs: list[Output], usage: Json, elapsed: float) -> Json:
        data = [self.whole_choice(index, output, elapsed) for index, output in enumerate(outputs)]
        counts = {"prompt_tokens": usage["prompt_tokens"], "total_tokens": usage["prompt_tokens"]}
        return {**self.envelope("list"), "data": data, "usage": counts}

    def whole_choice(self, index: int, output: Output, elapsed: float) -> Json:
        vector = output.embedding
        if vector is None:
            raise EngineError("the engine gave no embedding")
        if self.encoding == "float":
            return {"object": "embedding", "index": index, "embedding": vector}
        packed = struct.pack(f"<{len(vector)}f", *vector)
        return {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(packed).decode(),
        }
