"""The layer between an LLM API server and its engine: ZeroMQ sockets, threads and locks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .errors import (
    Aborted,
    Busy,
    Closed,
    ConfigError,
    EngineError,
    Error,
    Expired,
    InvalidRequest,
    Overloaded,
    Timeout,
    Unavailable,
    UnknownRequest,
)
from .layers import lazily
from .messages import Output, Request
from .transport.caller_side.client import Client
from .transport.caller_side.stream import Stream
from .transport.engine_side.server import Server

__version__ = "2.0.0"

# The parts above the transport load at first use, so that a copy without them works.
_LAZY = {
    "Engine": ".engine.base",
    "Runner": ".engine.runner",
    "batched": ".engine.functions",
    "local": ".engine.local",
    "Pipeline": ".web.pipeline",
    "WebServer": ".web.server",
    "WsgiApp": ".web.wsgi",
}
if TYPE_CHECKING:
    from .engine.base import Engine as Engine
    from .engine.functions import batched as batched
    from .engine.local import local as local
    from .engine.runner import Runner as Runner
    from .web.pipeline import Pipeline as Pipeline
    from .web.server import WebServer as WebServer
    from .web.wsgi import WsgiApp as WsgiApp

# Without the lazy names, so that `import *` works in such a copy too.
__all__ = [
    "Aborted",
    "Busy",
    "Client",
    "Closed",
    "ConfigError",
    "EngineError",
    "Error",
    "Expired",
    "InvalidRequest",
    "Output",
    "Overloaded",
    "Request",
    "Server",
    "Stream",
    "Timeout",
    "Unavailable",
    "UnknownRequest",
]
__getattr__ = lazily(__name__, _LAZY)
