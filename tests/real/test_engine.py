"""The example, called as the runner calls it."""

import collections
import itertools
import json
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from fdcomm import ConfigError, InvalidRequest, Request

from ..support import text_of
from .models import PROMPTS, SMALL, load


@pytest.fixture(scope="module")
def loaded():
    return load(SMALL)


@pytest.fixture
def engine(loaded):
    yield loaded
    loaded._sequences.clear()


@pytest.fixture
def passes(engine):
    """The shape of the input of each forward pass: sequences and tokens."""
    shapes = []

    def note_shape(_, given):
        shapes.append(tuple(given[0].shape))

    with engine._model.register_forward_pre_hook(note_shape):
        yield shapes


def run(engine, requests, running=()):
    """Let one request join at each step. Returns the outputs of each."""
    outputs = {request.id: [] for request in [*running, *requests]}
    waiting = list(requests)
    unfinished = len(outputs)
    while unfinished:
        if waiting and engine.has_room(waiting[0]):
            engine.add(waiting.pop(0))
        for output in engine.step():
            outputs[output.request_id].append(output)
            if output.finish_reason:
                engine.remove(output.request_id)
                unfinished -= 1
    return list(outputs.values())


def tokens_of(outputs):
    return [token for output in outputs for token in output.token_ids]


def give_logits(engine, monkeypatch, script):
    """Take the model's place, for one request at a time."""
    monkeypatch.setattr(engine, "_prefill", lambda tokens: (engine._empty_cache, None))
    monkeypatch.setattr(engine, "_forward", lambda batch: [next(script)])


def say(engine, monkeypatch, tokens, **fields):
    """The outputs of a request for which the model picks these tokens."""
    script = iter(torch.nn.functional.one_hot(torch.tensor(tokens), engine._vocabulary).float())
    give_logits(engine, monkeypatch, script)
    request = Request.of("Say", {"temperature": 0, "max_tokens": len(tokens), **fields})
    [outputs] = run(engine, [request])
    return outputs


def texts_of(outputs):
    return [output.text for output in outputs]


def summary(outputs):
    return tokens_of(outputs), text_of(outputs), outputs[-1].finish_reason


def test_requests_that_join_and_leave_a_batch_equal_generate(engine, small_reference):
    requests = [
        Request(prompt=prompt, temperature=0, max_tokens=14 - at)
        for at, prompt in enumerate(PROMPTS)
    ]
    for request, outputs in zip(requests, run(engine, requests)):
        assert summary(outputs) == small_reference.greedy(request.prompt, request.max_tokens)


def test_a_prompt_is_computed_once_and_then_a_step_is_one_pass(engine, passes):
    lengths = [len(engine.add(Request(prompt=prompt))["token_ids"]) for prompt in PROMPTS]
    assert passes == []
    assert len(engine.step()) == len(engine.step()) == 8
    assert passes == [(1, length - 1) for length in lengths if length > 1] + [(8, 1), (8, 1)]


def test_a_full_batch_has_no_room_until_a_request_leaves(engine):
    for number in range(8):
        assert engine.has_room(Request())
        engine.add(Request(str(number), "The"))
    assert not engine.has_room(Request())
    engine.remove("3")
    assert engine.has_room(Request())


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(engine):
    requests = [
        Request(prompt=PROMPTS[at], seed=seed, max_tokens=12)
        for at, seed in [(7, 1), (1, 1), (1, 1 + 2**32)]
    ]
    together = list(map(tokens_of, run(engine, requests)))
    assert together == [tokens_of(run(engine, [request])[0]) for request in requests]
    assert together[1] != together[2]


@pytest.mark.parametrize(
    "fields, weights",
    [
        ({}, [5, 3, 2]),
        ({"temperature": 0.5}, [25, 9, 4]),
        ({"temperature": 1e-320}, [1, 0, 0]),
        ({"top_k": 2}, [5, 3, 0]),
        ({"top_k": -1}, [5, 3, 2]),
        ({"top_p": 0.7}, [5, 3, 0]),
        ({"top_p": 0}, [1, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(engine, monkeypatch, fields, weights):
    give_logits(engine, monkeypatch, itertools.repeat(torch.tensor([0.3, 0.2, 0.5]).log()))
    [outputs] = run(engine, [Request.of("The", {"seed": 1, "max_tokens": 1000, **fields})])
    counts = collections.Counter(tokens_of(outputs))
    shares = [weight / sum(weights) for weight in weights]
    assert [counts[token] / 1000 for token in (2, 0, 1)] == pytest.approx(shares, rel=0.2)


def test_logprobs_are_the_models_for_prompt_and_reply(engine, small_reference):
    request = Request(
        prompt=PROMPTS[5], echo=True, logprobs=3, seed=1, temperature=1.5, max_tokens=5
    )
    prompt = engine.add(request)
    outputs, _ = run(engine, [Request(prompt=PROMPTS[7], max_tokens=3)], running=[request])
    tokens = prompt["token_ids"] + tokens_of(outputs)
    first, *entries = prompt["logprobs"] + [output.logprobs[0] for output in outputs]
    assert first == {"token": "A", "logprob": None, "top": []}
    assert len(entries) == len(tokens) - 1
    for entry, token, scores in zip(entries, tokens[1:], small_reference.logprobs(tokens)):
        assert entry["token"] == small_reference.tokenizer.decode([token])
        assert entry["logprob"] == pytest.approx(scores[token].item(), abs=1e-3)
        assert [score for _, score in entry["top"]] == pytest.approx(
            scores.topk(3).values.tolist(), abs=1e-3
        )


def test_a_reply_cut_at_any_token_has_the_tokenizers_text(engine, monkeypatch):
    tokens = engine._tokenizer.encode(" naïve 😀 日本語 \ufffd is n't . ")
    for length in range(1, len(tokens) + 1):
        expected = engine._tokenizer.decode(tokens[:length], clean_up_tokenization_spaces=False)
        assert text_of(say(engine, monkeypatch, tokens[:length])) == expected
    smile = engine._tokenizer.encode(" 😀!")
    assert texts_of(say(engine, monkeypatch, smile)) == [" ", "😀", "!"]


def test_a_token_that_is_part_of_a_character_has_its_own_bytes(engine, monkeypatch):
    outputs = say(engine, monkeypatch, engine._tokenizer.encode(" 😀!"), logprobs=0)
    first, second, third = [output.logprobs[0].get("bytes") for output in outputs]
    assert bytes(first + second) == " 😀".encode()
    assert third is None


@pytest.mark.parametrize("cut", [1, 5, 8])
def test_a_retry_repeats_what_was_said_after_one_prefill(engine, passes, cut):
    request = Request(prompt=PROMPTS[4], temperature=0, max_tokens=8)
    [expected] = run(engine, [request])
    passes.clear()
    [outputs] = run(engine, [replace(request, said=tokens_of(expected)[:cut])])
    assert outputs == expected
    steps = len(expected) - cut
    assert len(passes) == (1 + steps if steps else 0)


def test_a_folder_with_a_sentencepiece_style_tokenizer_keeps_spaces_and_characters(
    tmp_path, monkeypatch
):
    pieces = ["<unk>", "▁", "▁one", "▁two", ".", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(
        models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    sizes = {"vocab_size": len(pieces), "n_embd": 8, "n_layer": 1, "n_head": 1}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)).save_pretrained(
        tmp_path
    )
    engine = load(tmp_path)
    tokens = tokenizer.encode("one éé two").ids
    outputs = say(engine, monkeypatch, tokens, logprobs=0)
    assert texts_of(outputs) == [" one", " ", "", "é", "", "é", " two"]
    assert [output.logprobs[0]["bytes"] for output in outputs[2:4]] == [[195], [169]]
    assert engine.add(Request(prompt_token_ids=tokens))["text"] == "one éé two"
    with pytest.raises(InvalidRequest, match="at least one token"):
        engine.add(Request(prompt=""))


def test_the_end_token_stops_a_reply_unless_it_is_ignored(engine, monkeypatch):
    tokens = engine._tokenizer.encode("Yes<|endoftext|> no")
    stopped = say(engine, monkeypatch, tokens)
    assert summary(stopped) == (tokens[:2], "Yes", "stop")
    ignored = say(engine, monkeypatch, tokens, ignore_eos=True)
    assert summary(ignored) == (tokens, "Yes no", "length")


def test_a_reply_without_max_tokens_ends_with_the_context(engine):
    [outputs] = run(engine, [Request(prompt_token_ids=[13] * 1021, options={"ignore_eos": True})])
    assert [output.finish_reason for output in outputs] == [None, None, "length"]


@pytest.mark.parametrize("prompt", [PROMPTS[0], PROMPTS[4], PROMPTS[7]])
@pytest.mark.parametrize("temperature", [0, 1])
def test_an_adopted_request_goes_on_without_computing_the_prompt(
    engine, passes, prompt, temperature
):
    request = Request(prompt=prompt, temperature=temperature, seed=3, max_tokens=8, logprobs=0)
    [expected] = run(engine, [request])
    engine.add(request)
    first = engine.step()
    state, buffers = engine.export(request.id)
    state = json.loads(json.dumps(state))
    buffers = [memoryview(bytearray(buffer)) for buffer in buffers]
    engine.remove(request.id)
    passes.clear()
    engine.adopt(request, state, buffers)
    [rest] = run(engine, [], running=[request])
    assert first + rest == expected
    assert passes == [(1, 1)] * len(rest)


def test_a_cache_of_another_size_is_not_adopted(engine):
    engine.add(Request("mine", "Once upon"))
    engine.step()
    state, [cache] = engine.export("mine")
    with pytest.raises(RuntimeError, match="shape"):
        engine.adopt(Request("other"), state, [memoryview(bytearray(cache) * 2)])
    assert [output.request_id for output in engine.step()] == ["mine"]


def test_a_batch_of_none_is_a_start_up_error():
    with pytest.raises(ConfigError, match="batch must be 1 or more"):
        load(SMALL, batch="0")
