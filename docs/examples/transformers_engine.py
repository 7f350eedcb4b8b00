"""A Hugging Face causal language model as an fdcomm engine, on the CPU in float32.

    fdcomm serve --engine docs/examples/transformers_engine.py:TransformersEngine \\
        --engine-arg model=HuggingFaceTB/SmolLM2-135M-Instruct

One rule shapes this file: a running sequence's KV cache holds all its tokens but the last.
`_prefill` makes that true of a new prompt. `_forward` feeds every sequence's last token to the
model in one pass, and `_append` adds a new last token. `export` and `adopt` move tokens and cache.
"""

from __future__ import annotations

import json
import random
import re
from dataclasses import dataclass
from typing import Any, Sequence

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.convert_slow_tokenizer import bytes_to_unicode

from fdcomm import Engine, InvalidRequest, Output, Request
from fdcomm.engine.text import chat_ending
from fdcomm.messages import Logprob, Prompt, is_integer, require

HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
# A byte-level vocabulary, such as GPT-2's, spells each byte as a printable character.
BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


@dataclass
class _Sequence:
    request: Request
    cache: torch.Tensor  # [layer, key or value, head, position, channel]
    tokens: list[int]  # the prompt's, then the reply's
    prompt_length: int
    seed: int
    sent: int = 0  # characters of the reply that have gone out
    has_ended: bool = False


class TransformersEngine(Engine):
    capabilities = (
        "token_ids",
        "retries",
        "logprobs",
        "top_k",
        "ignore_eos",
        "add_special_tokens",
        "add_generation_prompt",
        "continue_final_message",
        "chat_template",
        "chat_template_kwargs",
    )

    def __init__(self, model: str, batch: str = "8") -> None:
        """`model` is a name on the hub or a folder. At most `batch` requests run at once."""
        self._batch = int(batch)
        if self._batch < 1:
            raise ValueError("batch must be 1 or more")
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._model.requires_grad_(False)
        self._context = self._model.config.max_position_embeddings
        self._vocabulary = self._model.config.vocab_size
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        added = self._tokenizer.added_tokens_decoder.values()
        self._markers = [token.content for token in added if token.special]
        self._full_stop = self._tokenizer.encode(".", add_special_tokens=False)
        ends = self._model.generation_config.eos_token_id
        self._ends = ends if isinstance(ends, list) else [ends]
        trial_cache, _ = self._prefill(self._full_stop)  # a trial run tells the cache's shape
        self._empty_cache = trial_cache[..., :0, :]
        self._sequences: dict[str, _Sequence] = {}

    # The Engine interface

    def has_room(self, request: Request) -> bool:
        return len(self._sequences) < self._batch

    def add(self, request: Request) -> Prompt:
        top_k = request.options.get("top_k")
        require(top_k is None or is_integer(top_k, -1), "top_k", "an integer, -1 or more")
        self._require_known(request.said or [], "said")
        text, tokens = self._read_prompt(request)
        seed = random.getrandbits(64) if request.seed is None else request.seed
        sequence = _Sequence(request, self._empty_cache, list(tokens), len(tokens), seed)
        prompt: Prompt = {"text": text, "token_ids": tokens}
        # Only scoring runs the model here: a prefill node adds a request once just to count it.
        if request.echo and request.logprobs is not None:
            prompt["logprobs"] = self._score_prompt(sequence)
        self._sequences[request.id] = sequence
        return prompt

    def step(self) -> list[Output]:
        outputs = []
        for sequence in self._sequences.values():
            outputs += self._repeat_said(sequence)
        batch = [sequence for sequence in self._sequences.values() if not sequence.has_ended]
        if not batch:
            return outputs
        for sequence in batch:
            if sequence.cache.shape[-2] < len(sequence.tokens) - 1:
                sequence.cache, _ = self._prefill(sequence.tokens[:-1])
        for sequence, logits in zip(batch, self._forward(batch)):
            outputs.append(self._advance(sequence, logits))
        return outputs

    def remove(self, request_id: str) -> None:
        del self._sequences[request_id]

    def export(self, request_id: str) -> tuple[Any, Sequence[Any]]:
        sequence = self._sequences[request_id]
        state = {
            "tokens": sequence.tokens,
            "prompt_length": sequence.prompt_length,
            "seed": sequence.seed,
            "sent": sequence.sent,
        }
        return state, [sequence.cache.flatten().numpy()]

    def adopt(self, request: Request, state: Any, buffers: Sequence[memoryview]) -> None:
        shape = list(self._empty_cache.shape)
        shape[-2] = len(state["tokens"]) - 1
        numbers = torch.frombuffer(buffers[0], dtype=torch.float32)
        cache = numbers.view(shape)  # fails for another model's sizes
        self._sequences[request.id] = _Sequence(request, cache, **state)

    # The model

    def _prefill(
        self, tokens: list[int], all_logits: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The cache of these tokens, and the last one's logits. All the logits would be large."""
        past = DynamicCache()
        kept = 0 if all_logits else 1  # to transformers, 0 means all
        result = self._model(torch.tensor([tokens]), cache=past, logits_to_keep=kept)
        return _gather(past, slice(None))[0], result.logits[0]

    def _forward(self, batch: list[_Sequence]) -> torch.Tensor:
        """Each sequence's logits for its next token. Its cache grows by one position."""
        # The model takes a rectangle, so shorter caches are padded on the left, under a mask.
        lengths = [len(sequence.tokens) - 1 for sequence in batch]
        longest = max(lengths)
        layers, _, heads, _, channels = self._empty_cache.shape
        padded = torch.zeros(layers, 2, len(batch), heads, longest, channels)
        mask = torch.zeros(len(batch), longest + 1, dtype=torch.long)
        for row, sequence in enumerate(batch):
            start = longest - lengths[row]
            padded[:, :, row, :, start:] = sequence.cache
            mask[row, start:] = 1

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

    def _repeat_said(self, sequence: _Sequence) -> list[Output]:
        """On a retry, the tokens that the caller has already. One prefill then covers them all."""
        said = sequence.request.said or []
        reply_length = len(sequence.tokens) - sequence.prompt_length
        outputs = []
        for token in said[reply_length:]:
            if not sequence.has_ended:
                outputs.append(self._append(sequence, token))
        return outputs

    def _advance(self, sequence: _Sequence, logits: torch.Tensor) -> Output:
        request = sequence.request
        # Seeded by position, so neither the batch nor a move to another node changes the draw.
        token = _sample(logits, request, seed=f"{sequence.seed} {len(sequence.tokens)}")
        output = self._append(sequence, token)
        if request.logprobs is not None:
            output.logprobs = [self._logprob(logits, token, request)]
        return output

    def _append(self, sequence: _Sequence, token: int) -> Output:
        request = sequence.request
        sequence.tokens.append(token)
        reply = sequence.tokens[sequence.prompt_length :]
        output = Output(request.id, token_ids=[token])
        if token in self._ends and not request.options.get("ignore_eos"):
            output.finish_reason = "stop"
        elif len(sequence.tokens) >= self._context or len(reply) == request.max_tokens:
            output.finish_reason = "length"
        sequence.has_ended = output.finish_reason is not None

        # A token's text depends on its neighbours, so decode the whole reply and send what is new.
        text = self._decode(reply, skip_special_tokens=True)
        if not sequence.has_ended:
            text = text.rstrip(HALF_A_CHARACTER)  # the next token may complete it
        output.text = text[sequence.sent :]
        sequence.sent += len(output.text)
        return output

    def _score_prompt(self, sequence: _Sequence) -> list[Logprob]:
        tokens = sequence.tokens
        entries = [self._unscored(tokens[0])]
        if len(tokens) > 1:
            sequence.cache, all_logits = self._prefill(tokens[:-1], all_logits=True)
            # The logits at one position predict the token at the next.
            for logits, token in zip(all_logits, tokens[1:]):
                entries.append(self._logprob(logits, token, sequence.request))
        return entries

    def _logprob(self, logits: torch.Tensor, token: int, request: Request) -> Logprob:
        scores = logits.log_softmax(-1)
        best = scores.topk(request.logprobs).indices.tolist()
        entry = self._unscored(token)
        entry["logprob"] = scores[token].item()
        entry["top"] = [[self._decode([other]), scores[other].item()] for other in best]
        return entry

    def _unscored(self, token: int) -> Logprob:
        entry: Logprob = {"token": self._decode([token]), "logprob": None, "top": []}
        if HALF_A_CHARACTER in entry["token"]:
            entry["bytes"] = self._bytes_of(token)
        return entry

    # The tokenizer

    def _decode(self, tokens: list[int], **how: bool) -> str:
        """Some tokenizers drop a text's leading space. Decoding behind a full stop keeps it."""
        tokens = self._full_stop + tokens
        text = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False, **how)
        return text.partition(".")[2]

    def _bytes_of(self, token: int) -> list[int]:
        spelling = self._tokenizer.convert_ids_to_tokens(token)
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling):  # SentencePiece's token for one byte
            return [int(spelling[3:5], 16)]
        if set(spelling) <= BYTE_OF.keys():
            return [BYTE_OF[character] for character in spelling]
        return list(self._decode([token]).encode())

    def _read_prompt(self, request: Request) -> tuple[str, list[int]]:
        is_chat = bool(request.messages) and not request.prompt_token_ids
        param = "messages" if is_chat else "prompt"
        text = request.prompt
        tokens = request.prompt_token_ids
        if not tokens:
            # Without a template, the runner's plain rendering of the chat stands as the prompt.
            template = request.options.get("chat_template") or self._tokenizer.chat_template
            is_templated = is_chat and bool(template)
            if is_templated:
                text = self._render_chat(request)
            elif request.options.get("chat_template_kwargs"):
                message = "no chat template is in use, so leave out chat_template_kwargs"
                raise InvalidRequest(message, "chat_template_kwargs")
            if len(text) > self._context * self._longest_token:
                raise self._too_long(param)  # unread, so that it doesn't hold up the batch
            tokens = self._encode(text, request, is_templated)

        require(None not in tokens, param, "at least one token long")
        if len(tokens) + (request.max_tokens or 0) > self._context:
            raise self._too_long(param)
        self._require_known(tokens, param)
        if request.prompt_token_ids:
            text = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return text, tokens

    def _encode(self, text: str, request: Request, is_templated: bool) -> list[int]:
        add_special = request.options.get("add_special_tokens")
        if add_special is None:
            add_special = not is_templated  # a template writes its own
        text = text.encode(errors="replace").decode()  # a tokenizer refuses half an emoji
        tokens = self._tokenizer.encode(text, add_special_tokens=bool(add_special))
        return tokens or [self._tokenizer.bos_token_id]

    def _render_chat(self, request: Request) -> str:
        options = request.options
        everything = json.dumps(request.messages, ensure_ascii=False)
        for marker in self._markers:  # with one of these, a message could pass for another turn
            if marker in everything:
                raise InvalidRequest(f"a chat can't hold {marker}: send a completion", "messages")
        messages = [
            {**message, "role": "system"} if message.get("role") == "developer" else message
            for message in request.messages
        ]
        try:
            given = options.get("chat_template_kwargs") or {}
            arguments = {**given, **chat_ending({**options, **given})}
            # Set last, so that the kwargs can't bring in a template that the endpoint didn't allow.
            arguments["chat_template"] = options.get("chat_template")
            arguments["tokenize"] = False
            return self._tokenizer.apply_chat_template(messages, **arguments)
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequest(f"the chat template failed: {error}", "messages") from None

    def _require_known(self, tokens: list[int], param: str) -> None:
        largest = max(tokens, default=0)
        require(largest < self._vocabulary, param, f"made of token ids below {self._vocabulary}")

    def _too_long(self, param: str) -> InvalidRequest:
        limit = f"this model's maximum context length is {self._context} tokens"
        message = f"{limit}, for the prompt and max_tokens together"
        return InvalidRequest(message, param, "context_length_exceeded")


def _gather(past: DynamicCache, positions: slice) -> torch.Tensor:
    """Some positions of a cache, as [sequence, layer, key or value, head, position, channel]."""
    parts = []
    for layer in past.layers:
        parts.append(layer.keys[:, :, positions])
        parts.append(layer.values[:, :, positions])
    return torch.stack(parts, dim=1).unflatten(1, (-1, 2))


def _sample(logits: torch.Tensor, request: Request, seed: str) -> int:
    if request.temperature == 0:
        return int(logits.argmax())
    ranked, tokens = logits.double().sort(descending=True)
    top_k = request.options.get("top_k") or 0
    if top_k > 0:
        ranked = ranked[:top_k]
    chances = ((ranked - ranked[0]) / request.temperature).softmax(-1)
    falls_short = chances.cumsum(-1)[:-1] < request.top_p
    kept = 1 + int(falls_short.sum())
    # Draw in the vocabulary's order: a batch's rounding can swap two ranks, and so change a draw.
    weights = torch.zeros_like(logits, dtype=chances.dtype)
    weights[tokens[:kept]] = chances[:kept]
    dice = torch.Generator().manual_seed(random.Random(seed).getrandbits(63))
    return int(torch.multinomial(weights, 1, generator=dice))
