"""The models, the command that serves one, and what `transformers` itself says of each."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fdcomm.commands.loading import load_engine

from ..support import ROOT, Process, streamed_text

SMALL = "distilbert/distilgpt2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = "docs/examples/transformers_engine.py:TransformersEngine"
EMIT_EXAMPLE = "docs/examples/transformers_emit.py:load"
LOAD_TIME = 600  # seconds, for a first download

PROMPTS = [
    "The",
    "Once upon a time",
    "def fibonacci(n):\n    if",
    "Good morning in Japanese is おはよう",
    "Smile: 😀😃😄😁 Smile: 😀😃😄😁 Smile:",
    "A socket is one end of a connection between two programs. When the other end goes away,",
    "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday. "
    "January, February, March, April, May, June,",
    "The lighthouse keeper counted the ships every night, and wrote their names in a book. " * 4
    + "One night",
]


def load(model, example=EXAMPLE, **arguments):
    return load_engine(f"{ROOT}/{example}", {"model": str(model), **arguments})


@contextlib.contextmanager
def serve(model, *flags, engine=EXAMPLE):
    """Each process takes seconds to import torch, so most tests use `over_http` instead."""
    engine_flags = ["--engine", engine, "--engine-arg", f"model={model}"]
    with Process("serve", "--port", 0, *engine_flags, *flags) as process:
        yield process.http(LOAD_TIME), process


def complete_at_once(http, bodies):
    """Stream each on a connection of its own. Returns their token ids, texts and finish reasons."""

    def complete(body):
        chunks = http.stream(**{"temperature": 0, "return_token_ids": True, **body})
        assert chunks[-1] == "[DONE]", chunks[-1]
        # The first chunk holds the prompt's ids.
        choices = [chunk["choices"][0] for chunk in chunks[1:-1]]
        tokens = [token for choice in choices for token in choice["token_ids"]]
        return tokens, streamed_text(chunks), choices[-1]["finish_reason"]

    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(complete, bodies))


class Reference:
    """One prompt at a time, with no code of the example."""

    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.model.requires_grad_(False)
        self.greedy = functools.lru_cache(None)(self._greedy)

    def _greedy(self, prompt, max_tokens):
        """The token ids, the text and the finish reason."""
        given = self.tokenizer(prompt, return_tensors="pt")
        end = self.tokenizer.eos_token_id
        result = self.model.generate(
            **given, max_new_tokens=max_tokens, do_sample=False, pad_token_id=end
        )
        tokens = result[0, given.input_ids.shape[1] :].tolist()
        text = self.tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return tokens, text, "stop" if tokens[-1] == end else "length"

    def logprobs(self, tokens):
        """Row n scores the token after token n."""
        return self.model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    def chat_prompt(self, messages):
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
