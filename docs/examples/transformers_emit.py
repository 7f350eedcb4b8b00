"""`model.generate` as an fdcomm engine: it blocks, and hands over its tokens through `emit`.

    fdcomm serve --engine docs/examples/transformers_emit.py:load --threads 2 \\
        --engine-arg model=HuggingFaceTB/SmolLM2-135M-Instruct

If `generate` raises, that request fails. If the caller leaves, `emit` raises and stops `generate`.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fdcomm import InvalidRequest, Output


def load(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def generate(request, emit):
        prompt = request.prompt_token_ids or tokenizer.encode(request.prompt)
        room = network.config.max_position_embeddings - len(prompt)
        if not prompt or room < 1:
            raise InvalidRequest("the prompt is empty, or longer than the context", "prompt")
        sampling = {"do_sample": False}
        if request.temperature > 0:
            if request.seed is not None:  # the threads share torch's random numbers
                raise InvalidRequest("this engine can't honour seed", "seed")
            temperature = float(request.temperature)
            sampling.update(do_sample=True, temperature=temperature, top_p=request.top_p, top_k=0)

        streamer = Streamer(tokenizer, emit)
        inputs = torch.tensor([prompt])
        mask = torch.ones_like(inputs)
        # The runner applies max_tokens: after the last token, `emit` raises.
        network.generate(
            inputs, attention_mask=mask, max_new_tokens=room, streamer=streamer, **sampling
        )
        if len(streamer.reply) == room:
            emit(Output("", finish_reason="length"))

    generate.capabilities = ["strict"]
    return generate


class Streamer:
    """`generate` calls `put` with the prompt, and then with each new token."""

    def __init__(self, tokenizer, emit):
        self.tokenizer = tokenizer
        self.emit = emit
        self.has_seen_prompt = False
        self.reply = []
        self.sent = 0  # characters

    def put(self, tokens):
        if not self.has_seen_prompt:
            self.has_seen_prompt = True
            return
        self.reply += tokens.tolist()
        text = self.tokenizer.decode(
            self.reply, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # the next token may complete a character
        self.emit(Output("", text[self.sent :], tokens.tolist()))
        self.sent = len(text)

    def end(self):
        pass
