"""The smallest engine: a function that takes a request and yields its tokens."""

from __future__ import annotations

import logging
import traceback
from typing import Any, Callable, Iterable, Iterator

from ..errors import ConfigError, EngineError, Error, as_error
from ..messages import Output, Request
from .base import SAMPLING_OPTIONS, Engine

logger = logging.getLogger(__name__)

GeneratorFunction = Callable[[Request], Iterable[Any]]


class GeneratorEngine(Engine):
    """A step advances each request's generator once, so one that blocks holds up the others."""

    def __init__(self, function: GeneratorFunction) -> None:
        self._function = function
        self._generators: dict[str, Iterator[Any]] = {}
        # It does its own sampling, so those options are its business, as the temperature is.
        self.capabilities = {*SAMPLING_OPTIONS, *getattr(function, "capabilities", ())}

    def add(self, request: Request) -> None:
        self._generators[request.id] = iter(self._function(request))

    def step(self) -> list[Output]:
        outputs = []
        for request_id, generator in self._generators.items():
            try:
                token: Any = next(generator)
                if isinstance(token, (str, bytes)):
                    outputs.append(Output(request_id, token))  # type: ignore[arg-type]  # the runner decodes bytes
                elif isinstance(token, Output):
                    outputs.append(Output(**{**vars(token), "request_id": request_id}))
                else:
                    raise EngineError(
                        f"the engine yielded {type(token).__name__}, not str, bytes or Output"
                    )
            except StopIteration:
                outputs.append(Output(request_id, finish_reason="stop"))
            except Exception as error:
                outputs.append(Output(request_id, error=blame_engine(error)))
        return outputs

    def remove(self, request_id: str) -> None:
        generator = self._generators.pop(request_id)
        if hasattr(generator, "close"):
            generator.close()


def as_engine(engine: Engine | GeneratorFunction) -> Engine:
    if isinstance(engine, Engine):
        return engine
    if not callable(engine) or isinstance(engine, type):
        raise ConfigError(
            f"an engine is an instance of Engine or a generator function, not {engine!r}"
        )
    return GeneratorEngine(engine)


def blame_engine(error: Exception) -> Error:
    """Log where the engine's code raised. The message may quote a prompt, so only the caller gets it."""
    if not isinstance(error, Error):
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("the engine raised %s\n%s", type(error).__name__, frames.rstrip())
    return as_error(error)
