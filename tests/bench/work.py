"""The work that every contender does, and the check that it did all of it."""

import itertools

WORDS = [f" w{number}" for number in range(1000)]


class Failed(Exception):
    """A trial lost something or didn't finish, so it has no figure."""


def words(request):
    """fdcomm's engine: one short word a token, until `max_tokens` ends it."""
    yield from itertools.cycle(WORDS)


words.capabilities = ("ignore_eos",)  # it has no end token


def check_texts(texts, streams, tokens):
    """Every stream must have every token, once and in order."""
    expected = "".join(itertools.islice(words(None), tokens))
    right = sum(text == expected for text in texts)
    if right != streams or len(texts) != streams:
        raise Failed(
            f"{right} of {streams} streams had their {tokens} tokens, and {len(texts)} came"
        )
