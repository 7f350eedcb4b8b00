import math
from collections import Counter
from dataclasses import replace

import pytest

from fdcomm import ConfigError, InvalidRequest, Request
from fdcomm.engine.ngram import CONTEXT, END, SCORED_AT_ONCE, NgramEngine

from ..support import running, text_of

CORPUS = "the cat sat\n\nthe cat sat\n\nthe cat sat\n\nthe cat ran"


@pytest.fixture(scope="module")
def model():
    return NgramEngine()


@pytest.fixture
def tiny():
    return NgramEngine(CORPUS)


def generate(engine, prompt="The", steps=20, beside=(), **fields):
    requests = [Request.of(other, {}) for other in beside]
    requests.append(Request.of(prompt, fields))
    for request in requests:
        engine.add(request)
    outputs = [engine.step()[-1] for _ in range(steps)]
    for request in requests:
        engine.remove(request.id)
    return outputs


def ids(outputs):
    return [output.token_ids[0] for output in outputs]


def scores_of(engine, prompt):
    request = Request.of(prompt, {"echo": True, "logprobs": 2})
    entries = engine.add(request)["logprobs"]
    engine.remove(request.id)
    return entries


def test_a_seed_gives_one_text_whatever_else_is_in_the_batch(model):
    assert ids(generate(model, seed=5)) == ids(generate(model, seed=5, beside=["A", "If"]))
    assert len({text_of(generate(model, seed=seed)) for seed in range(-5, 5)}) == 10
    assert ids(generate(model, steps=100)) != ids(generate(model, steps=100))


@pytest.mark.parametrize(
    "fields, share, tolerance",
    [
        ({}, 0.75, 0.04),
        ({"temperature": 0.5}, 0.9, 0.04),
        ({"temperature": 0}, 1, 0),
        ({"top_p": 0.7}, 1, 0),
        ({"top_k": 1}, 1, 0),
    ],
)
def test_it_samples_as_the_counts_and_the_settings_say(tiny, fields, share, tolerance):
    words = Counter()
    for seed in range(1000):
        words[text_of(generate(tiny, "the cat", 1, seed=seed, **fields))] += 1
    assert set(words) <= {" sat", " ran"}
    assert words[" sat"] / 1000 == pytest.approx(share, abs=tolerance)


def test_it_ends_by_itself_unless_told_not_to(tiny):
    assert [output.finish_reason for output in generate(tiny, "the", 3)] == [None, None, "stop"]
    assert END not in ids(generate(tiny, "the", 50, ignore_eos=True))


def test_a_penalty_turns_it_from_what_it_has_said(tiny):
    outputs = generate(tiny, "", 6, temperature=0, ignore_eos=True, presence_penalty=2)
    assert text_of(outputs) == " the cat sat the cat ran"


def test_logprobs_are_a_distribution_and_the_same_for_prompt_and_reply(tiny):
    context = tiny.encode("the cat")
    assert scores_of(tiny, context)[0]["logprob"] is None
    vocabulary = range(len(tiny._model.pieces))
    entries = [scores_of(tiny, [*context, token])[-1] for token in vocabulary]
    assert sum(math.exp(entry["logprob"]) for entry in entries) == pytest.approx(1)

    [output] = generate(tiny, "the cat", 1, temperature=0, logprobs=2)
    assert output.logprobs == [entries[output.token_ids[0]]]
    chances = [math.exp(logprob) for _, logprob in output.logprobs[0]["top"]]
    assert chances == pytest.approx([0.75, 0.25], abs=1e-5)


def test_a_token_that_is_part_of_a_character_has_its_own_bytes(tiny):
    assert [entry.get("bytes") for entry in scores_of(tiny, "éa")] == [[195], [169], None]


def test_long_prompts_are_scored_a_piece_a_step_and_the_shortest_first(tiny):
    tokens = tiny.encode(" the cat sat") * SCORED_AT_ONCE
    scored = {"echo": True, "logprobs": 2, "max_tokens": 0}
    long = tiny.add(Request("long", prompt_token_ids=tokens, **scored))
    short = tiny.add(Request("short", prompt_token_ids=tokens[: SCORED_AT_ONCE + 1], **scored))
    tiny.add(Request("stream", options={"ignore_eos": True}))

    progress = []
    for _ in range(5):
        outputs = tiny.step()
        assert outputs.pop().request_id == "stream"
        for output in outputs:
            tiny.remove(output.request_id)
        ended = [output.request_id for output in outputs]
        progress.append((len(short["logprobs"]) + len(long["logprobs"]), ended))
    piece = SCORED_AT_ONCE
    assert progress == [
        (piece, []),
        (piece + 1, ["short"]),
        (2 * piece + 1, []),
        (3 * piece + 1, []),
        (4 * piece + 1, ["long"]),
    ]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_long_prompts_scores_arrive_whole(ipc, client, tiny, max_tokens):
    sentence = tiny.encode(" the cat sat")
    expected = scores_of(tiny, sentence * 2)
    expected += expected[3:] * (SCORED_AT_ONCE - 2)
    with running(tiny, ipc):
        prompt = sentence * SCORED_AT_ONCE
        [output] = client.generate(prompt, echo=True, logprobs=2, max_tokens=max_tokens)
    assert output.prompt["logprobs"] == expected
    assert output.usage == {"prompt_tokens": len(prompt), "completion_tokens": max_tokens}


def test_a_retry_repeats_what_was_said_in_one_step_and_goes_on_as_before(model):
    fields = {"id": "r", "seed": 3, "ignore_eos": True, "frequency_penalty": 1, "logprobs": 1}
    expected = generate(model, steps=12, **fields)
    model.add(replace(Request.of("The", fields), said=ids(expected[:10])))
    first = model.step()
    second = model.step()
    model.remove("r")
    assert first == expected[:11]
    assert second == expected[11:]


def test_what_was_said_stands_whatever_the_model_would_choose(tiny):
    tiny.add(Request("r", "the cat", temperature=0, said=[*tiny.encode(" ran"), END]))
    outputs = tiny.step()
    assert [(output.text, output.finish_reason) for output in outputs] == [
        (" ran", None),
        ("", "stop"),
    ]
    with pytest.raises(InvalidRequest, match="said must be"):
        tiny.add(Request(said=[10**9]))


@pytest.mark.parametrize("text", ["", "The xyzzy,  naïve\n✅ 日本語\x00\x1c"])
def test_any_text_survives_the_tokenizer(model, text):
    assert model.decode(model.encode(text)) == text


def test_texts_that_share_words_have_closer_embeddings(model):
    def embed(text):
        return generate(model, text, 1, embed=True)[0].embedding

    vector = embed("the class name")
    assert math.hypot(*vector) == pytest.approx(1)
    assert math.dist(vector, embed("a class name")) < math.dist(vector, embed("if not"))


def test_another_node_goes_on_from_an_export(model):
    fields = {"seed": 3, "ignore_eos": True, "frequency_penalty": 1}
    request = Request.of("The", fields)
    model.add(request)
    outputs = model.step()
    state, buffers = model.export(request.id)
    model.remove(request.id)

    other = NgramEngine()
    other.adopt(request, state, [memoryview(bytearray(buffer)) for buffer in buffers])
    for _ in range(19):
        outputs += other.step()
    assert ids(outputs) == ids(generate(model, **fields))


def test_token_ids_beside_messages_are_the_prompt(ipc, client, tiny):
    messages = [{"role": "user", "content": "cat"}]
    with running(tiny, ipc):
        outputs = list(client.generate(tiny.encode("the"), messages=messages, temperature=0))
    assert text_of(outputs) == " cat sat"
    assert outputs[-1].usage["prompt_tokens"] == 1


@pytest.mark.parametrize(
    "prompt, fields, param",
    [
        ([10**9], {}, "prompt"),
        ("a", {"max_tokens": CONTEXT}, "prompt"),
        ("a", {"top_k": "x"}, "top_k"),
    ],
)
def test_a_request_that_it_cannot_serve_is_refused(model, prompt, fields, param):
    with pytest.raises(InvalidRequest) as caught:
        model.add(Request.of(prompt, fields))
    assert caught.value.param == param


def test_an_empty_corpus_is_refused():
    with pytest.raises(ConfigError, match="no words"):
        NgramEngine(" \n\n ")
