"""An engine that calls a tool. It has no model: it follows the script that a model would.

    fdcomm serve --engine docs/examples/tool_engine.py:weather

Asked "What is the weather in Paris?", it calls the first tool with {"city": "Paris"}. Given the
tool's result, it answers in words. A real engine parses its model's text to find the same calls.
"""

import json
import uuid

from fdcomm import Output


def weather(request):
    messages = request.messages or [{"role": "user", "content": request.prompt}]
    last = messages[-1]
    tool_name = choose_tool(request.options)
    if last["role"] == "tool":
        yield "The weather is "
        yield last["content"]
    elif tool_name is None:
        yield "I have no tool to look that up."
    else:
        city = last["content"].rpartition(" ")[2].strip("?.!")
        yield from call(tool_name, {"city": city})


weather.capabilities = ["tools"]


def choose_tool(options):
    """The name of the tool to call, or None if the caller allows none."""
    tools = options.get("tools")
    choice = options.get("tool_choice", "auto")
    if not tools or choice == "none":
        return None
    chosen = choice if isinstance(choice, dict) else tools[0]
    return chosen["function"]["name"]


def call(name, arguments):
    """One call, as OpenAI streams it: first its id and name, then its arguments in pieces."""
    opening = {
        "index": 0,
        "id": f"call_{uuid.uuid4().hex}",
        "type": "function",
        "function": {"name": name, "arguments": ""},
    }
    yield Output("", tool_calls=[opening])
    text = json.dumps(arguments)
    for start in range(0, len(text), 8):
        piece = {"index": 0, "function": {"arguments": text[start : start + 8]}}
        yield Output("", tool_calls=[piece])
    yield Output("", finish_reason="tool_calls")
