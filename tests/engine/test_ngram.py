import math
from collections import Counter

import pytest

from fdcomm import ConfigError, InvalidRequest, Request
from fdcomm.commands.loading import load_engine
from fdcomm.engine.ngram import CONTEXT, END, NgramEngine

CORPUS = "the cat sat\n\nthe cat sat\n\nthe cat sat\n\nthe cat ran"


@pytest.fixture(scope="module")
def model():
    return NgramEngine()


def generate(engine, prompt="The", steps=20, beside=(), **fields):
    requests = [*(Request.of(other, {}) for other in beside), Request.of(prompt, fields)]
    for request in requests:
        engine.add(request)
    outputs = [engine.step()[-1] for _ in range(steps)]
    for request in requests:
        engine.remove(request.id)
    return outputs


def ids(outputs):
    return [output.token_ids[0] for output in outputs]


def test_a_seed_gives_one_text_whatever_else_is_in_the_batch(model):
    assert ids(generate(model, seed=5)) == ids(generate(model, seed=5, beside=["A", "If"]))
    assert len({tuple(ids(generate(model, seed=seed))) for seed in range(-5, 5)}) == 10
    assert ids(generate(model, steps=100)) != ids(generate(model, steps=100))


@pytest.mark.parametrize(
    "fields, share",
    [
        ({}, 0.75),
        ({"temperature": 0.5}, 0.9),
        ({"temperature": 0}, 1),
        ({"top_p": 0.7}, 1),
        ({"top_k": 1}, 1),
    ],
)
def test_it_samples_as_the_counts_and_the_settings_say(fields, share):
    engine = NgramEngine(CORPUS)
    said = Counter(
        generate(engine, "the cat", 1, seed=seed, **fields)[0].text for seed in range(1000)
    )
    assert set(said) <= {" sat", " ran"} and said[" sat"] / 1000 == pytest.approx(
        share, abs=0.04 * (share < 1)
    )


def test_it_ends_by_itself_unless_told_not_to():
    engine = NgramEngine(CORPUS)
    assert [output.finish_reason for output in generate(engine, "the", 3)] == [None, None, "stop"]
    assert END not in ids(generate(engine, "the", 50, ignore_eos=True))


def test_a_penalty_turns_it_from_what_it_has_said():
    outputs = generate(
        NgramEngine(CORPUS), "", 6, temperature=0, ignore_eos=True, presence_penalty=2
    )
    assert "".join(output.text for output in outputs) == " the cat sat the cat ran"


def test_logprobs_are_a_distribution_and_the_same_for_prompt_and_reply():
    engine = NgramEngine(CORPUS)
    context = engine.encode("the cat")

    def scored(token):
        request = Request.of([*context, token], {"echo": True, "logprobs": 2})
        entries = engine.add(request)["logprobs"]
        engine.remove(request.id)
        assert entries[0]["logprob"] is None
        return entries[-1]

    assert sum(
        math.exp(scored(token)["logprob"]) for token in range(len(engine._pieces))
    ) == pytest.approx(1)
    (output,) = generate(engine, "the cat", 1, temperature=0, logprobs=2)
    assert output.logprobs == [scored(output.token_ids[0])]
    assert [math.exp(logprob) for _, logprob in output.logprobs[0]["top"]] == pytest.approx(
        [0.75, 0.25], abs=1e-5
    )


@pytest.mark.parametrize("text", ["", "The xyzzy,  naïve\n✅ 日本語\x00\x1c"])
def test_any_text_survives_the_tokenizer(model, text):
    assert model.decode(model.encode(text)) == text


def test_texts_that_share_words_have_closer_embeddings(model):
    a, b, c = (
        generate(model, text, 1, embed=True)[0].embedding
        for text in ("the class name", "a class name", "if not")
    )
    assert math.hypot(*a) == pytest.approx(1) and math.dist(a, b) < math.dist(a, c)


def test_another_node_goes_on_from_an_export(model):
    fields = {"seed": 3, "ignore_eos": True, "frequency_penalty": 1}
    request, other = Request.of("The", fields), NgramEngine()
    model.add(request)
    first = model.step()
    state, buffers = model.export(request.id)
    model.remove(request.id)
    other.adopt(request, state, [memoryview(bytearray(buffer)) for buffer in buffers])
    assert ids(first + [other.step()[0] for _ in range(19)]) == ids(generate(model, **fields))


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_corpus_file_is_read_as_utf8_or_refused(tmp_path, encoding):
    (tmp_path / "corpus").write_text(
        "the café" if encoding != "utf-16-le" else "the cafe", encoding
    )
    if encoding.startswith("utf-8"):
        outputs = generate(load_engine("ngram", {}, str(tmp_path / "corpus")), "", 3)
        assert "".join(output.text for output in outputs) == " the café"
    else:
        with pytest.raises(ConfigError, match="save it as UTF-8"):
            load_engine("ngram", {}, str(tmp_path / "corpus"))
