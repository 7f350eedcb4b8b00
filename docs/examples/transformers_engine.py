"""A Hugging Face causal language model as an fdcomm engine, on the CPU in float32.

    fdcomm serve --engine docs/examples/transformers_engine.py:TransformersEngine \\
        --engine-arg model=HuggingFaceTB/SmolLM2-135M-Instruct

One rule shapes this file: a running sequence's KV cache holds all its tokens but the last.
`_prefill` makes that true of a new prompt. `_forward` feeds every sequence's last token to the model
in one pass, and `_advance` appends a new last token. `export` and `adopt` move tokens and cache.
"""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Any, Sequence

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from fdcomm import Engine, InvalidRequest, Output, Request
from fdcomm.messages import Logprob, Prompt, is_integer, require


@dataclass
class _Sequence:
    request: Request
    cache: torch.Tensor  # [layer, key or value, head, position, channel]
    tokens: list[int]  # the prompt's, then the reply's
    prompt_length: int
    seed: int
    sent: int = 0  # characters of the reply that have gone out


class TransformersEngine(Engine):
    capabilities = ("logprobs", "top_k")

    def __init__(self, model: str, batch: str = "8") -> None:
        """`model` is a name on the hub or a folder. At most `batch` requests run at once."""
        self._batch = int(batch)
        if self._batch < 1:
            raise ValueError("batch must be 1 or more")
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._model = AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32
        ).requires_grad_(False)
        self._context = self._model.config.max_position_embeddings
        self._vocabulary = self._model.config.vocab_size
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        self._lead = self._tokenizer.encode(".", add_special_tokens=False)
        ends = self._model.generation_config.eos_token_id
        self._ends = ends if isinstance(ends, list) else [ends]
        self._empty_cache = self._prefill(self._lead)[0][
            ..., :0, :
        ]  # a trial run tells the cache's shape
        self._sequences: dict[str, _Sequence] = {}

    # The Engine interface

    def has_room(self, request: Request) -> bool:
        return len(self._sequences) < self._batch

    def add(self, request: Request) -> Prompt:
        top_k = request.options.get("top_k")
        require(top_k is None or is_integer(top_k, -1), "top_k", "an integer, -1 or more")
        text, tokens = self._read_prompt(request)
        seed = random.getrandbits(64) if request.seed is None else request.seed
        sequence = _Sequence(request, self._empty_cache, list(tokens), len(tokens), seed)
        prompt: Prompt = {"text": text, "token_ids": tokens}
        # Only scoring runs the model here: a prefill node adds a request once just to learn its length.
        if request.echo and request.logprobs is not None:
            prompt["logprobs"] = [{"token": self._decode(tokens[:1]), "logprob": None, "top": []}]
            if len(tokens) > 1:  # the logits at one position predict the token at the next
                sequence.cache, logits = self._prefill(tokens[:-1], all_logits=True)
                prompt["logprobs"] += [
                    self._logprob(row, token, request) for row, token in zip(logits, tokens[1:])
                ]
        self._sequences[request.id] = sequence
        return prompt

    def step(self) -> list[Output]:
        batch = list(self._sequences.values())
        for sequence in batch:
            if sequence.cache.shape[-2] < len(sequence.tokens) - 1:
                sequence.cache, _ = self._prefill(sequence.tokens[:-1])
        return [
            self._advance(sequence, logits) for sequence, logits in zip(batch, self._forward(batch))
        ]

    def remove(self, request_id: str) -> None:
        del self._sequences[request_id]

    def export(self, request_id: str) -> tuple[Any, Sequence[Any]]:
        sequence = self._sequences[request_id]
        state = {
            name: getattr(sequence, name) for name in ("tokens", "prompt_length", "seed", "sent")
        }
        return state, [sequence.cache.flatten().numpy()]

    def adopt(self, request: Request, state: Any, buffers: Sequence[memoryview]) -> None:
        shape = list(self._empty_cache.shape)
        shape[-2] = len(state["tokens"]) - 1
        cache = torch.frombuffer(buffers[0], dtype=torch.float32).view(
            shape
        )  # fails for another model's sizes
        self._sequences[request.id] = _Sequence(request, cache, **state)

    # The model

    def _prefill(
        self, tokens: list[int], all_logits: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The cache of these tokens, and their logits: only the last one's unless asked, as they are large."""
        past = DynamicCache()
        result = self._model(
            torch.tensor([tokens]), cache=past, logits_to_keep=0 if all_logits else 1
        )
        return _gather(past, slice(None))[0], result.logits[0]

    def _forward(self, batch: list[_Sequence]) -> torch.Tensor:
        """Each sequence's logits for its next token. Its cache grows by one position."""
        # The model takes a rectangle, so shorter caches are padded on the left and the mask hides the padding.
        lengths = [len(sequence.tokens) - 1 for sequence in batch]
        longest = max(lengths)
        layers, _, heads, _, channels = self._empty_cache.shape
        padded = torch.zeros(layers, 2, len(batch), heads, longest, channels)
        mask = torch.zeros(len(batch), longest + 1, dtype=torch.long)
        for row, (sequence, length) in enumerate(zip(batch, lengths)):
            padded[:, :, row, :, longest - length :] = sequence.cache
            mask[row, longest - length :] = 1
        past = DynamicCache()
        for layer, (keys, values) in enumerate(padded):
            past.update(keys, values, layer)
        result = self._model(
            torch.tensor([sequence.tokens[-1:] for sequence in batch]),
            position_ids=torch.tensor(lengths)[:, None],
            attention_mask=mask,
            cache=past,
        )
        for sequence, newest in zip(batch, _gather(past, slice(-1, None))):
            sequence.cache = torch.cat([sequence.cache, newest], dim=-2)
        return result.logits[:, -1]

    # From logits to an output

    def _advance(self, sequence: _Sequence, logits: torch.Tensor) -> Output:
        request, tokens = sequence.request, sequence.tokens
        # Seeded by position, so that neither the batch nor a move to another node changes the draw.
        token = _sample(logits, request, seed=f"{sequence.seed} {len(tokens)}")
        tokens.append(token)
        reply = tokens[sequence.prompt_length :]
        output = Output(request.id, token_ids=[token])
        if request.logprobs is not None:
            output.logprobs = [self._logprob(logits, token, request)]
        if token in self._ends and not request.options.get("ignore_eos"):
            output.finish_reason = "stop"
        elif len(tokens) >= self._context or len(reply) == request.max_tokens:
            output.finish_reason = "length"
        # A token's text depends on its neighbours, so decode the whole reply and send what is new.
        text = self._decode(reply, skip_special_tokens=True)
        if output.finish_reason is None:
            text = text.rstrip(
                "\N{REPLACEMENT CHARACTER}"
            )  # half a character, which the next token may complete
        output.text = text[sequence.sent :]
        sequence.sent += len(output.text)
        return output

    def _logprob(self, logits: torch.Tensor, token: int, request: Request) -> Logprob:
        scores = logits.log_softmax(-1)
        best = scores.topk(request.logprobs).indices.tolist()
        top = [[self._decode([other]), scores[other].item()] for other in best]
        return {"token": self._decode([token]), "logprob": scores[token].item(), "top": top}

    # The tokenizer

    def _decode(self, tokens: list[int], **how: bool) -> str:
        """Some tokenizers drop a text's leading space. Decoding behind a full stop keeps it."""
        text = self._tokenizer.decode(
            self._lead + tokens, clean_up_tokenization_spaces=False, **how
        )
        return text.partition(".")[2]

    def _read_prompt(self, request: Request) -> tuple[str, list[int]]:
        param = "messages" if request.messages else "prompt"
        # Without a template, the runner's plain rendering of the chat stands as the prompt.
        templated = request.messages and (
            request.options.get("chat_template") or self._tokenizer.chat_template
        )
        text = self._render_chat(request) if templated else request.prompt
        # Reading no more than could fit refuses a huge prompt without holding up the batch.
        readable = text[: self._context * self._longest_token].encode(errors="replace").decode()
        tokens = request.prompt_token_ids or self._tokenizer.encode(
            readable, add_special_tokens=not templated
        )
        tokens = tokens or [self._tokenizer.bos_token_id]
        if len(tokens) + (request.max_tokens or 0) > self._context or len(readable) < len(text):
            limit = f"this model's maximum context length is {self._context} tokens"
            raise InvalidRequest(
                f"{limit}, for the prompt and max_tokens together", param, "context_length_exceeded"
            )
        require(None not in tokens, param, "at least one token long")
        require(
            max(tokens) < self._vocabulary, param, f"made of token ids below {self._vocabulary}"
        )
        if request.prompt_token_ids:
            text = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return text, tokens

    def _render_chat(self, request: Request) -> str:
        options = request.options
        try:
            arguments = {
                "add_generation_prompt": True,
                **(options.get("chat_template_kwargs") or {}),
            }
            # Set last, so that the kwargs can't bring in a template which the endpoint didn't allow.
            arguments.update(chat_template=options.get("chat_template"), tokenize=False)
            return self._tokenizer.apply_chat_template(request.messages, **arguments)
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequest(f"the chat template failed: {error}", "messages") from None


def _gather(past: DynamicCache, positions: slice) -> torch.Tensor:
    """Some positions of the model's cache, as [sequence, layer, key or value, head, position, channel]."""
    parts = [part[:, :, positions] for layer in past.layers for part in (layer.keys, layer.values)]
    return torch.stack(parts, dim=1).unflatten(1, (-1, 2))


def _sample(logits: torch.Tensor, request: Request, seed: str) -> int:
    if request.temperature == 0:
        return int(logits.argmax())
    ranked, tokens = logits.double().sort(descending=True)
    ranked = ranked[: max(request.options.get("top_k") or 0, 0) or None]
    chances = ((ranked - ranked[0]) / request.temperature).softmax(-1)
    kept = 1 + int((chances.cumsum(-1)[:-1] < request.top_p).sum())
    # Back in the vocabulary's order: a batch's rounding can swap two ranks, which must not change the draw.
    weights = torch.zeros_like(logits, dtype=chances.dtype).scatter(
        0, tokens[:kept], chances[:kept]
    )
    dice = torch.Generator().manual_seed(random.Random(seed).getrandbits(63))
    return int(torch.multinomial(weights, 1, generator=dice))
