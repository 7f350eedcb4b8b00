"""Small engines whose right output is plain to see."""

import itertools


def shout(request):
    for word in request.prompt.split():
        yield word.upper() + " "


def count(request):
    """Never ends by itself. A token names its request's prompt and its own place."""
    for number in itertools.count():
        yield f"{request.prompt}{number} "


def counted(prompt, tokens):
    """The text that `count` gives."""
    return "".join(f"{prompt}{number} " for number in range(tokens))
