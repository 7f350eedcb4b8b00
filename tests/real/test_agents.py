"""OpenAI's Agents SDK, which speaks the Responses API by default, with one tool."""

import asyncio

import agents
import openai
import pytest

from ..support import Process

agents.set_tracing_disabled(True)  # or it would send each run to OpenAI


@pytest.fixture(scope="module")
def url():
    engine = "docs/examples/tool_engine.py:weather"
    with Process("serve", "--port", 0, "--engine", engine) as server:
        yield server.http().wait_healthy().url + "/v1"


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_an_agent_calls_its_tool_and_answers_with_the_result(url, streamed):
    asked_for = []

    @agents.function_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        asked_for.append(city)
        return "sunny"

    async def ask(question):
        async with openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            model = agents.OpenAIResponsesModel("default", client)
            agent = agents.Agent("forecaster", instructions="Help.", tools=[weather], model=model)
            if not streamed:
                return await agents.Runner.run(agent, question)
            result = agents.Runner.run_streamed(agent, question)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(ask("What is the weather in Paris?"))
    assert asked_for == ["Paris"]
    assert result.final_output == "The weather is sunny"
    assert result.context_wrapper.usage.requests == 2
