"""How a check is declared, and how it fails."""


class Failure(BaseException):
    """Not an Exception, so that an `except Exception` in the student's code can't hide it."""

    def __init__(self, expected, happened):
        super().__init__(expected, happened)
        self.expected = expected
        self.happened = happened


def check(section, seconds=10):
    """Mark a function as a check. `section` is the heading of its page that explains it."""

    def mark(function):
        function.section = section
        function.seconds = seconds  # only a hang takes this long
        return function

    return mark


def expect(what, actual, expected):
    """Only the first failure is shown, so `what` must make sense without the calls before it."""
    if actual != expected:
        raise Failure(f"{what}: {expected!r:.300}", f"{actual!r:.300}")


def require(condition, expected, happened):
    if not condition:
        raise Failure(expected, happened)
