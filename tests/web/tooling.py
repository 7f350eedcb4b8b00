"""What the tests of tool calls and of responses share."""

import contextlib
import json
import runpy

import pytest

from ..support import ROOT
from .rig import ScriptedEngine, endpoint, started

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "parameters": CITY, "strict": True}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
FLAT_TOOLS = [{"type": "function", **FUNCTION}]


def opens(index, name, **fields):
    """A piece of the scripted engine's script that opens a call."""
    return {"tool_calls": [{"index": index, "function": {"name": name}, **fields}]}


def argues(index, piece):
    return {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


# Text, and two calls whose arguments interleave. The second has no id of the engine's.
TWO_CALLS = [
    "Let ",
    "me see.",
    opens(0, "weather", id="call_a", type="function"),
    argues(0, '{"city":'),
    opens(1, "weather"),
    argues(1, '{"city":"Oslo"}'),
    argues(0, '"Rome"}'),
    "",
]


class ToolEngine(ScriptedEngine):
    capabilities = ("script", "tools", "logprobs")


def example_engine():
    return runpy.run_path(str(ROOT / "docs/examples/tool_engine.py"))["weather"]


@contextlib.contextmanager
def served(engine, **server_arguments):
    """Yields an endpoint, with its `engine` and that engine's `address`."""
    with started(engine, **server_arguments), endpoint(engine.address) as web:
        web.engine = engine
        web.address = engine.address
        yield web


def sdk(web):
    """The official client, which is told not to retry, so that no failure is hidden."""
    openai = pytest.importorskip("openai")
    no_proxy = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{web.url}/v1", api_key="key", max_retries=0, http_client=no_proxy
    )


def typed_events(lines):
    """Yield the data of each event of a response, once its `event` line is checked."""
    kind = None
    for line in lines:
        if line.startswith(b"event: "):
            kind = line[7:].strip().decode()
        elif line.startswith(b"data: "):
            data = json.loads(line[6:])
            assert data["type"] == kind
            yield data
