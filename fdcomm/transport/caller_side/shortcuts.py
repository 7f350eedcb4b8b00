"""What a Client, and whatever takes its place, builds on `generate` and `describe`.

In `map`, the client's thread gathers an answer's rows. The user's thread reads them only after
`_Answer.is_whole` is set, so no lock guards them.
"""

from __future__ import annotations

import threading
from collections import deque
from typing import Any, Callable, Iterable, Iterator, Sequence

from ...errors import Error
from ...messages import Output, Request, is_integer, new_id, require
from ...rows import Row, ending_alone, is_last, merge, output_of, row_of
from ..closing import Closing
from .stream import Stream, TakesRows

AHEAD = 16  # `map` holds this many times `concurrency` answers, so one slow prompt idles no others


class Shortcuts(Closing):
    generate: Callable[..., Stream]
    describe: Callable[..., dict[str, Any]]

    def status(self, request_id: str, timeout: float | None = None) -> dict[str, Any]:
        """As `describe`, without the `meta`."""
        description = self.describe(request_id, timeout)
        del description["meta"]
        return description

    def complete(self, prompt: str | Sequence[int] | Request = "", **fields: Any) -> Output:
        """The whole answer, as one output. It takes what `generate` does, and raises likewise."""
        with self.generate(prompt, **fields) as stream:
            return output_of(merge([row_of(output) for output in stream]), stream.id)

    def map(
        self, prompts: Iterable[Any], *, concurrency: int = 64, **fields: Any
    ) -> Iterator[Output]:
        """The whole answer to each prompt, in order. One that failed has `error` set."""
        require(not isinstance(prompts, str), "prompts", "several prompts, not one string")
        require(is_integer(concurrency, 1), "concurrency", "an integer, 1 or more")
        Request.of("", fields)  # a bad field is no fault of any one prompt's
        fields.setdefault("group", new_id())  # so that none times out behind the others
        places = threading.Semaphore(concurrency - 1)  # beside that of the next prompt
        most_held = AHEAD * concurrency
        answers: deque[_Answer] = deque()
        try:
            for prompt in prompts:
                answer = _Answer(places)
                answers.append(answer)
                add = TakesRows(answer.add)
                try:
                    answer.stream = self.generate(prompt, on_outputs=add, **fields)
                except Error as error:
                    answer.add([ending_alone(error=error)])
                places.acquire()  # every stream ends or times out, so the waits are bounded
                while answers and (answers[0].is_whole.is_set() or len(answers) >= most_held):
                    yield _take_first(answers)
            while answers:
                yield _take_first(answers)
        finally:
            for answer in answers:
                if answer.stream is not None:
                    answer.stream.close()


class _Answer:
    def __init__(self, places: threading.Semaphore) -> None:
        self.stream: Stream | None = None
        self.rows: list[Row] = []
        self.is_whole = threading.Event()
        self._places = places

    def add(self, rows: list[Row], round_: object = None) -> None:
        self.rows += rows
        if is_last(rows[-1]):
            self.rows = [merge(self.rows)]  # now, as it may wait long for its turn
            self.is_whole.set()
            self._places.release()


def _take_first(answers: deque[_Answer]) -> Output:
    answers[0].is_whole.wait()  # still in the queue, so that a Ctrl-C here aborts it too
    answer = answers.popleft()
    return output_of(answer.rows[0], answer.stream.id if answer.stream else "")
