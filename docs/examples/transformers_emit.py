"""`model.generate` as an fdcomm engine: it blocks, and hands over its tokens through `emit`.

    fdcomm serve --engine docs/examples/transformers_emit.py:load --threads 2 \\
        --engine-arg model=HuggingFaceTB/SmolLM2-135M-Instruct

If `generate` raises, that request fails. If the caller leaves, `emit` raises and stops `generate`.
"""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fdcomm import InvalidRequest, Output


def load(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def generate(request, emit):
        prompt = request.prompt_token_ids or encode(tokenizer, request)
        room = network.config.max_position_embeddings - len(prompt)
        if not prompt or room < 1:
            raise InvalidRequest("the prompt is empty, or longer than the context", "prompt")
        vocabulary = network.config.vocab_size
        if max(prompt) >= vocabulary:
            raise InvalidRequest(f"prompt must be made of token ids below {vocabulary}", "prompt")
        sampling = {"do_sample": False}
        if request.temperature > 0:
            if request.seed is not None:  # the threads share torch's random numbers
                raise InvalidRequest("this engine can't honour seed: leave it out", "seed")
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

    generate.capabilities = ["token_ids"]
    return generate


def encode(tokenizer, request):
    # For a model without a template, the runner has put a plain form of the chat in `prompt`.
    if not request.messages or not tokenizer.chat_template:
        return tokenizer.encode(request.prompt)
    everything = json.dumps(request.messages, ensure_ascii=False)
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and token.content in everything:  # it could pass for another turn
            raise InvalidRequest(f"a chat can't hold {token}: send a completion", "messages")
    messages = [
        {**message, "role": "system"} if message.get("role") == "developer" else message
        for message in request.messages
    ]
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template is a program, and may raise anything
        raise InvalidRequest(f"the chat template failed: {error}", "messages") from None
    return tokenizer.encode(text, add_special_tokens=False)  # the template writes its own


class Streamer:
    """`generate` calls `put` with the prompt, and then with each new token."""

    def __init__(self, tokenizer, emit):
        self.tokenizer = tokenizer
        self.emit = emit
        self.prompt_tokens = None
        self.reply = []
        self.sent = 0  # characters

    def put(self, tokens):
        if self.prompt_tokens is None:
            self.prompt_tokens = tokens.numel()
            return
        self.reply += tokens.tolist()
        text = self.tokenizer.decode(
            self.reply, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # the next token may complete a character
        usage = {"prompt_tokens": self.prompt_tokens}  # or the runner would count its words
        self.emit(Output("", text[self.sent :], tokens.tolist(), usage=usage))
        self.sent = len(text)

    def end(self):
        pass
