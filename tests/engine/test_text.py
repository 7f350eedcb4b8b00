import random

import pytest

from fdcomm.engine.text import TextFilter


def filtered(tokens, stops=()):
    text_filter, pieces = TextFilter(stops), []
    for at, token in enumerate(tokens):
        pieces.append(text_filter.feed(token, last=at == len(tokens) - 1))
        if text_filter.stopped:
            break
    return pieces


@pytest.mark.parametrize(
    "tokens, stops, pieces",
    [
        (["x E", "N", "D y"], ["END"], ["x ", "", ""]),
        (["x E", "N", ""], ["END"], ["x ", "", "EN"]),
        (["E", "E", "Nd", "!"], ["END"], ["", "E", "ENd", "!"]),
        (["a-b+c"], ["+", "-"], ["a"]),
        (["a", "b"], [""], ["a", "b"]),
        ([b"\xe2", b"\x9c", b"\x85"], [], ["", "", "✅"]),
        ([b"\xe2", "a", b"\xe2"], [], ["", "\ufffda", "\ufffd"]),
        ([b"a\xe2", b"\x9c\x85b"], ["✅"], ["a", ""]),
    ],
)
def test_text_is_held_back_only_while_in_doubt(tokens, stops, pieces):
    assert filtered(tokens, stops) == pieces


def test_how_the_text_is_split_into_tokens_makes_no_difference():
    dice = random.Random(1)
    for _ in range(3000):
        text, stop = ("".join(dice.choices("ab✅", k=dice.randint(1, most))) for most in (20, 4))
        data = text.encode()
        cuts = [0, *sorted(dice.choices(range(len(data)), k=dice.randrange(12))), len(data)]
        assert (
            "".join(filtered([data[a:b] for a, b in zip(cuts, cuts[1:])], [stop]))
            == text.partition(stop)[0]
        )
