"""The smallest engine: a function that takes a request, and yields its tokens or returns them."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator, Mapping

from ..errors import EngineError
from ..messages import Output, Request, is_last
from .base import Engine, blame_engine

Function = Callable[..., Any]

# A function does its own sampling, so these are its business, as the temperature is.
# One that declares "strict" has only what it declares.
SAMPLING_OPTIONS = (
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "top_k",
    "min_p",
    "min_tokens",
)


class FunctionEngine(Engine):
    """What the engines that are made from a function share."""

    def __init__(self, function: Function) -> None:
        self.function = function
        declared = set(getattr(function, "capabilities", ()))
        self.capabilities = declared if "strict" in declared else {*declared, *SAMPLING_OPTIONS}


class GeneratorEngine(FunctionEngine):
    """A step advances each request's generator once, so one that blocks holds up the others."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self._generators: dict[str, Iterator[Any]] = {}

    def add(self, request: Request) -> None:
        self._generators[request.id] = tokens_of(request.id, self.function(request))

    def step(self) -> list[Output]:
        outputs = []
        for request_id, generator in self._generators.items():
            try:
                output = as_output(request_id, next(generator))
            except StopIteration:
                output = Output(request_id, finish_reason="stop")
            except BaseException as error:
                output = Output(request_id, error=blame_engine(error, request_id))
            outputs.append(output)
        return outputs

    def remove(self, request_id: str) -> None:
        close(self._generators.pop(request_id))


def tokens_of(request_id: str, result: Any) -> Iterator[Any]:
    """What a function returned, as tokens. A whole answer is one token that ends its request."""
    is_whole = isinstance(result, (str, bytes, Output))
    # Iterating over these would give keys, or items in no order.
    is_misleading = isinstance(result, (Mapping, set, frozenset))
    is_iterable = isinstance(result, Iterable) or hasattr(result, "__getitem__")
    if is_iterable and not is_whole and not is_misleading:
        tokens: Iterator[Any] = iter(result)
        return tokens
    return iter([whole_answer(request_id, result)])


def whole_answer(request_id: str, answer: Any) -> Output:
    output = as_output(request_id, answer, "returned")
    if not is_last(output):
        output.finish_reason = "stop"
    return output


def as_output(request_id: str, token: Any, verb: str = "yielded") -> Output:
    if isinstance(token, (str, bytes)):
        return Output(request_id, token)  # type: ignore[arg-type]  # the runner decodes bytes
    if isinstance(token, Output):
        output = Output(**vars(token))  # a copy, as the function may use its own again
        output.request_id = request_id
        return output
    raise EngineError(f"the engine {verb} {type(token).__name__}, not str, bytes or Output")


def close(tokens: Iterator[Any]) -> None:
    """Let a generator run its `finally` blocks."""
    if hasattr(tokens, "close"):
        tokens.close()
