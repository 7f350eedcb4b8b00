"""Tool calls and responses through the store, a retry, and a prefill/decode pair."""

import contextlib

import pytest

import fdcomm
from fdcomm.failover import Nodes

from ..support import Process, choices_of, events, running, serving, wait_until
from .rig import CHAT, HI, endpoint
from .tooling import CHAT_TOOLS, FLAT_TOOLS, TWO_CALLS, ToolEngine, typed_events

RESPONSES = "/v1/responses"
EVENTS = RESPONSES + "/%s?stream=true"


def read(web, method, path, body=None):
    with web.open(method, path, body) as response:
        assert response.status == 200, response.read()
        return response.headers["X-Request-Id"], response.read()


@pytest.mark.parametrize(
    ("route", "fields", "replay", "aggregate"),
    [
        (CHAT, {"messages": HI, "tools": CHAT_TOOLS, "resumable": True}, "/v1/streams/%s", False),
        # Only a response has the same events however an engine would merge its outputs.
        (RESPONSES, {"input": "hi", "tools": FLAT_TOOLS, "background": True}, EVENTS, True),
    ],
    ids=["chat", "response"],
)
def test_a_call_replays_from_the_store_after_a_restart(
    ipc, tmp_path, route, fields, replay, aggregate
):
    with running(ToolEngine(), ipc, store=tmp_path, aggregate=aggregate), endpoint(ipc) as web:
        call_id, live = read(web, "POST", route, {"script": TWO_CALLS, "stream": True, **fields})
    with running(ToolEngine(), ipc, store=tmp_path, aggregate=aggregate), endpoint(ipc) as web:
        assert read(web, "GET", replay % call_id) == (call_id, live)
    assert b"Oslo" in live


def test_a_call_cut_by_the_loss_of_its_engine_goes_on_at_the_next(ipc):
    lost = ToolEngine()
    following = ToolEngine()
    lost.capabilities = ["script", "tools", "retries"]
    following.capabilities = ["script", "tools", "retries"]
    following.gates.add("never at first")
    script = [*TWO_CALLS[:4], {"wait": "never at first"}, *TWO_CALLS[4:]]
    body = {"messages": HI, "tools": CHAT_TOOLS, "script": script, "stream": True}
    client = fdcomm.Client(ipc, sync_interval=0.05)
    with Nodes([client], retries=1) as nodes, serving(fdcomm.Pipeline(nodes)) as web:
        with running(lost, ipc):
            response = web.open("POST", CHAT, body)
            stream = (data for _, data in events(response))
            chunks = [next(stream) for _ in range(5)]  # the role, and four tokens
        with running(following, ipc), response:
            chunks += stream
    choices = choices_of(chunks)
    deltas = [each for choice in choices for each in choice["delta"].get("tool_calls", [])]
    first_call = [delta["function"] for delta in deltas if delta["index"] == 0]
    assert [function.get("name") for function in first_call] == ["weather", None, None]
    assert "".join(function["arguments"] for function in first_call) == '{"city":"Rome"}'
    assert choices[-1]["finish_reason"] == "tool_calls"


def test_a_background_response_on_a_prefill_decode_pair_is_replayed_and_cancelled():
    body = {"input": "hi", "background": True, "ignore_eos": True, "max_output_tokens": 5000}
    with Process("serve", "--port", 0, "--split", "--step-ms", 10) as server:
        web = server.http().wait_healthy()
        with contextlib.closing(web.open("POST", RESPONSES, {**body, "stream": True})) as response:
            live = typed_events(response)
            seen = [next(live) for _ in range(8)]
        path = f"{RESPONSES}/{seen[0]['response']['id']}"
        assert web.call("POST", path + "/cancel")[1]["status"] == "cancelled"
        wait_until(lambda: web.metrics()["fdcomm_requests_running"] == 0)
        _, replay = read(web, "GET", path + "?stream=true")
        assert list(typed_events(replay.splitlines()))[:8] == seen
