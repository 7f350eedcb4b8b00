"""On its way from the runner to the formatter, an output is a row: text, token ids and parts.

The parts are those other fields of an `Output` that are set, by name. Nearly every row has none.
A row costs a fraction of an `Output`. One of those is made only for the user's own code, for a
choice's start and end, or for a route that has more to format than a text.
"""

from __future__ import annotations

from operator import itemgetter
from typing import Any, Callable, List, Mapping, NamedTuple, Sequence, Tuple

from .messages import Logprob, Output, Prompt

Parts = Mapping[str, Any]  # never changed, as rows share them
# A row that came off the wire is a list, of the same three.
Row = Tuple[Any, Any, Parts]  # until the runner has seen it, its text may be bytes
Step = List[Tuple[str, Row]]  # each row with its request's id

NO_PARTS: Parts = {}


def row_of(output: Output) -> Row:
    # Spelt out, since going by PARTS would triple its cost. A test holds the two together.
    if (
        output.finish_reason is None
        and output.logprobs is None
        and output.reasoning is None
        and output.embedding is None
        and output.usage is None
        and output.prompt is None
        and output.extra is None
        and output.error is None
        and output.tool_calls is None
        and output.count == 1
    ):
        return output.text, output.token_ids, NO_PARTS
    parts = {name: value for name in PARTS if (value := getattr(output, name)) is not None}
    if output.count != 1:
        parts["count"] = output.count
    return output.text, output.token_ids, parts


def output_of(row: Row, request_id: str = "", seq: int = 0) -> Output:
    text, token_ids, parts = row
    output = Output(request_id, text, token_ids)
    output.seq = seq
    if parts:
        vars(output).update(parts)
    return output


def error_row(error: BaseException, text: str = "") -> Row:
    return text, [], {"error": error}


def ending_alone(**parts: Any) -> Row:
    """An ending that is no output of the request, as a timeout is."""
    return "", [], {**parts, "count": 0}


def is_last(row: Row) -> bool:
    parts = row[2]
    return "finish_reason" in parts or "error" in parts


def count_outputs(row: Row) -> int:
    """More than 1 if it is merged, and 0 for an ending alone."""
    count: int = row[2].get("count", 1)
    return count


def count_tokens(row: Row, blank: int = 0) -> int:
    """How many tokens a row stands for. `blank` is for an empty one that is not an ending."""
    text, token_ids, parts = row
    if len(token_ids):
        return len(token_ids)
    if not parts:
        return 1 if text else blank
    if text or parts.get("reasoning") or parts.get("tool_calls"):
        return count_outputs(row)
    return 0 if is_last(row) else blank


# The parts

OBJECT_BYTES = 400  # at most what Python spends on a row, or on one logprob
NUMBER_BYTES = 32


class Part(NamedTuple):
    kind: type
    merge: Callable[[list[Any]], Any]  # makes one value of those in consecutive outputs
    size: Callable[[Any], int]  # about how many bytes a value holds
    aggregates: bool = False  # an engine may merge it, since a reader loses nothing by that


def _chain(lists: Sequence[list[Any]]) -> list[Any]:
    return [item for each in lists for item in each]


def _join_tool_calls(deltas: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """A call's first delta has its id and name, and each brings a piece of its arguments."""
    by_index: dict[int, list[dict[str, Any]]] = {}
    for delta in _chain(deltas):
        by_index.setdefault(delta["index"], []).append(delta)
    calls = []
    for first, *later in by_index.values():
        functions = [delta.get("function") or {} for delta in (first, *later)]
        arguments = "".join(function.get("arguments") or "" for function in functions)
        calls.append({**first, "function": {**functions[0], "arguments": arguments}})
    return calls


def _size_of_logprobs(entries: list[Logprob]) -> int:
    return OBJECT_BYTES * sum(1 + len(entry["top"]) for entry in entries)


def _size_of_numbers(numbers: Sequence[float]) -> int:
    return NUMBER_BYTES * len(numbers)


def _size_of_prompt(prompt: Prompt) -> int:
    numbers = _size_of_numbers(prompt.get("token_ids", []))
    return len(prompt.get("text", "")) + numbers + _size_of_logprobs(prompt.get("logprobs", []))


def _size_as_text(value: Any) -> int:
    return len(str(value))


_first = itemgetter(0)
_last = itemgetter(-1)

# Merging, measuring and the wire all go by this table, so a new part needs no code in them.
PARTS = {
    "finish_reason": Part(str, _last, len, aggregates=True),
    "logprobs": Part(list, _chain, _size_of_logprobs, aggregates=True),
    "reasoning": Part(str, "".join, len, aggregates=True),
    "embedding": Part(list, _last, _size_of_numbers),
    "usage": Part(dict, _last, _size_as_text, aggregates=True),
    "prompt": Part(dict, _first, _size_of_prompt),
    "extra": Part(object, _last, _size_as_text),
    "error": Part(BaseException, _last, _size_as_text),
    "tool_calls": Part(list, _join_tool_calls, _size_as_text),
}


def size_of(row: Row) -> int:
    """About how many bytes it holds."""
    text, token_ids, parts = row
    size = OBJECT_BYTES + len(text) + NUMBER_BYTES * len(token_ids)
    for name, value in parts.items():
        if name != "count":
            size += PARTS[name].size(value)
    return size


def merge(rows: Sequence[Row]) -> Row:
    """Join consecutive rows of one request."""
    if len(rows) == 1:
        return rows[0]
    texts, token_ids, all_parts = zip(*rows)
    found: dict[str, list[Any]] = {}
    for parts in filter(None, all_parts):
        for name in parts.keys() & PARTS:
            found.setdefault(name, []).append(parts[name])
    merged = {name: PARTS[name].merge(values) for name, values in found.items()}
    merged["count"] = sum([parts.get("count", 1) for parts in all_parts])
    return "".join(texts), _chain(token_ids), merged
