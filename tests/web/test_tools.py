"""Tool calls in a chat."""

import json

import pytest

from ..support import choices_of, events
from .rig import CHAT, HI, endpoint, refusal
from .tooling import (
    CHAT_TOOLS,
    TWO_CALLS,
    ToolEngine,
    argues,
    example_engine,
    opens,
    sdk,
    served,
)

WITH_TOOLS = {"messages": HI, "tools": CHAT_TOOLS}


@pytest.fixture(scope="module")
def tooled():
    with served(ToolEngine()) as web:
        yield web


def chat(web, **body):
    return web.call("POST", CHAT, {**WITH_TOOLS, **body})


def deltas_of(chunks):
    return [each for choice in choices_of(chunks) for each in choice["delta"].get("tool_calls", [])]


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "stream helper"])
def test_the_official_client_runs_a_tool_loop_with_the_example_engine(streamed):
    def turn(client, messages):
        arguments = {"model": "m", "messages": messages, "tools": CHAT_TOOLS}
        if not streamed:
            return client.chat.completions.create(**arguments).choices[0]
        with client.chat.completions.stream(**arguments) as stream:
            return stream.get_final_completion().choices[0]

    with served(example_engine()) as web, sdk(web) as client:
        messages = [{"role": "user", "content": "What is the weather in Paris?"}]
        asked = turn(client, messages)
        assert asked.finish_reason == "tool_calls"
        assert not asked.message.content
        (call,) = asked.message.tool_calls
        assert (call.type, call.function.name) == ("function", "weather")
        assert json.loads(call.function.arguments) == {"city": "Paris"}
        result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
        answered = turn(client, [*messages, asked.message, result])
        assert answered.finish_reason == "stop"
        assert answered.message.content == "The weather is sunny"


def test_the_tools_reach_the_engine_as_they_were_sent(tooled):
    choice = {"type": "function", "function": {"name": "weather"}}
    assert chat(tooled, tool_choice=choice, parallel_tool_calls=False, max_tokens=1)[0] == 200
    assert tooled.engine.seen[-1].options == {
        "tools": CHAT_TOOLS,
        "tool_choice": choice,
        "parallel_tool_calls": False,
    }


def test_a_whole_message_has_each_call_once_and_whole(tooled):
    (choice,) = chat(tooled, script=TWO_CALLS)[1]["choices"]
    assert choice["finish_reason"] == "tool_calls"
    assert choice["message"]["content"] == "Let me see."
    first, second = choice["message"]["tool_calls"]
    assert first == {
        "id": "call_a",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city":"Rome"}'},
    }
    assert second["id"].startswith("call_")
    assert second["function"] == {"name": "weather", "arguments": '{"city":"Oslo"}'}


def test_content_is_null_beside_calls_and_a_cut_call_ends_with_length(tooled):
    (choice,) = chat(tooled, script=TWO_CALLS[2:], max_tokens=2)[1]["choices"]
    assert choice["message"]["content"] is None
    assert choice["finish_reason"] == "length"


def test_only_the_first_delta_of_a_call_names_it(tooled):
    repeating = {"index": 0, "id": "call_a", "function": {"name": "weather", "arguments": "{}"}}
    script = [opens(0, "weather", id="call_a"), {"tool_calls": [repeating]}, ""]
    chunks = tooled.stream(CHAT, **WITH_TOOLS, script=script)
    opening = {"name": "weather", "arguments": ""}
    assert deltas_of(chunks) == [
        {"index": 0, "id": "call_a", "type": "function", "function": opening},
        {"index": 0, "function": {"arguments": "{}"}},
    ]
    assert choices_of(chunks)[-1]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("tokens_per_event", [1, 3, 100])
def test_calls_survive_merging_at_either_end(tokens_per_event):
    # The helper takes a call for whole once the next begins, so these don't interleave.
    script = [*TWO_CALLS[:4], argues(0, '"Rome"}'), *TWO_CALLS[4:6], ""]
    extras = {"script": script, "max_streaming_response_tokens": tokens_per_event}
    with served(ToolEngine(), aggregate=True) as web, sdk(web) as client:
        arguments = {"model": "m", "n": 2, "extra_body": extras, **WITH_TOOLS}
        with client.chat.completions.stream(**arguments) as stream:
            choices = stream.get_final_completion().choices
    assert len(choices) == 2
    for choice in choices:
        assert choice.message.content == "Let me see."
        assert calls_of(choice.message) == [
            ("weather", '{"city":"Rome"}'),
            ("weather", '{"city":"Oslo"}'),
        ]


def test_a_stream_of_calls_cut_at_every_event_goes_on_at_another_endpoint(tooled):
    body = {**WITH_TOOLS, "script": TWO_CALLS, "stream": True, "resumable": True}
    with tooled.open("POST", CHAT, body) as response:
        uncut = list(events(response))
    path = "/v1/streams/" + uncut[0][1]["id"]
    assert uncut[-2][1]["choices"][0]["finish_reason"] == "tool_calls"
    with endpoint(tooled.address) as other:
        for cut, (event_id, _) in enumerate(uncut[:-1], 1):
            with other.open("GET", path, headers={"Last-Event-ID": event_id}) as response:
                assert list(events(response)) == uncut[cut:]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": "weather"}, "tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools"),
        ({"tools": [{"type": "function", "name": "flat"}]}, "tools"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls"),
        ({"functions": [{"name": "f"}]}, "functions"),
    ],
)
def test_bad_tools_are_a_400_that_names_the_field(tooled, body, param):
    assert refusal(chat(tooled, **body))[:2] == (400, param)


def test_a_completion_has_no_place_for_calls_so_it_takes_no_tools(tooled):
    assert refusal(tooled.complete(prompt="p", tools=CHAT_TOOLS))[:2] == (400, "tools")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("piece", [argues(0, "{}"), opens(1, "weather")], ids=["no name", "gap"])
def test_a_malformed_call_is_the_engines_fault(tooled, piece, stream):
    status, body = chat(tooled, script=[piece], stream=stream)
    assert status == 500
    assert "bad output" in body["error"]["message"]
