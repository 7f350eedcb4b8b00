import itertools
from pathlib import Path

import pytest

from ...engines import counted
from ...faults.rig import Sse
from ...support import MODES, events, python, streamed_text, total, wait_until

MIXED = pytest.mark.parametrize(("engine", "caller"), [("old", "new"), ("new", "old")])
MIXED_PAIRS = [each for each in itertools.product(["old", "new"], repeat=3) if len(set(each)) == 2]
LONG = 200_000  # tokens: far longer than a test, yet they fit in a decode node's blocks
LARGE_PROMPTS = ["x" * 3_000_000, 'привет 🌍 "\n' * 100_000]


def assert_streams_are_whole(web):
    chunks = web.stream(prompt=["a", "b"], n=2, max_tokens=600)  # a window is 256
    for index, prompt in enumerate("aabb"):
        assert streamed_text(chunks, index) == counted(prompt, 600)
    assert chunks[-1] == "[DONE]"

    status, body = web.complete(prompt="é", max_tokens=3, return_token_ids=True)
    assert status == 200, body
    assert body["choices"][0]["text"] == counted("é", 3)
    assert body["choices"][0]["completion_token_ids"] == [0, 1, 2]
    assert body["usage"]["completion_tokens"] == 3


def assert_errors_keep_their_kind(web):
    status, body = web.complete(prompt="refuse")
    assert status == 400
    assert body["error"]["code"] == "context_length_exceeded"
    assert Sse(web, "fail", LONG).error()["code"] == "internal_error"


def assert_large_prompts_and_outputs_arrive(web):
    for prompt in LARGE_PROMPTS:
        status, body = web.complete(prompt=prompt, max_tokens=2)
        assert status == 200, body
        is_whole = body["choices"][0]["text"] == counted(prompt, 2)  # too long to show
        assert is_whole


def wait_for_running(web, count):
    wait_until(lambda: web.metrics()["fdcomm_requests_running"] == count, f"{count} to run")


def assert_a_disconnect_aborts(web):
    aborted = web.metrics()["fdcomm_requests_aborted_total"]
    stream = Sse(web, "endless", LONG)
    assert next(iter(stream))["choices"][0]["text"] == "endless0 "
    stream.response.close()
    wait_until(lambda: web.metrics()["fdcomm_requests_aborted_total"] > aborted, "the abort")
    wait_for_running(web, 0)


def begin_resumable(web, tokens):
    """Read a little of two choices, and leave. Returns the path, last event id and events."""
    stream = Sse(web, "r", tokens, n=2, resumable=True)
    with stream.response:
        first = list(itertools.islice(events(stream.response), 5))
    event_ids = [event_id for event_id, _ in first]
    chunks = [data for _, data in first]
    return f"/v1/streams/{chunks[0]['id']}", event_ids[-1], chunks


def assert_resumes(web, begun, tokens):
    path, last_event_id, chunks = begun
    with web.open("GET", path, headers={"Last-Event-ID": last_event_id}) as response:
        assert response.status == 200, response.read()
        chunks = chunks + [data for _, data in events(response)]
    assert chunks[-1] == "[DONE]"
    assert streamed_text(chunks, 0) == streamed_text(chunks, 1) == counted("r", tokens)


def assert_deletes(web, begun):
    path = begun[0]
    assert web.call("DELETE", path)[0] == 200
    assert web.call("GET", path)[0] == 404
    wait_for_running(web, 0)


def assert_all_works(web):
    assert_streams_are_whole(web)
    assert_errors_keep_their_kind(web)
    assert_large_prompts_and_outputs_arrive(web)
    assert_a_disconnect_aborts(web)
    assert_resumes(web, begin_resumable(web, 400), 400)
    assert_deletes(web, begin_resumable(web, LONG))
    assert total(web.metrics(), "fdcomm_messages_rejected_total") == 0


@MIXED
def test_an_endpoint_uses_an_engine_of_the_other_version(versions, engine, caller, mode, address):
    if address.startswith("tcp"):
        versions.secret = "open sesame"
    versions.engine(engine, address, "--mode", mode)
    web = versions.endpoint(caller, "--connect", address)
    assert streamed_text(web.stream(prompt="which version")) == versions.package(engine)
    assert_all_works(web)


@MIXED
def test_a_program_uses_an_engine_of_the_other_version(versions, engine, caller, mode, ipc):
    versions.engine(engine, ipc, "--mode", mode, "--aggregate")
    script = Path(__file__).with_name("caller.py")
    result = python(script, ipc, env=versions.environment(caller))
    assert result.stdout.strip() == versions.package(caller)


@pytest.mark.parametrize("engine", ["old", "new"])
@pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")])
def test_a_stream_resumes_on_a_worker_of_the_other_version(
    versions, engine, first, second, mode, ipc
):
    versions.engine(engine, ipc, "--mode", mode)
    web = versions.endpoint(first, "--connect", ipc)
    short = begin_resumable(web, 400)
    endless = begin_resumable(web, LONG)
    web.process.kill()

    web = versions.endpoint(second, "--connect", ipc)
    assert_resumes(web, short, 400)
    assert_deletes(web, endless)


@pytest.mark.parametrize(
    ("mode", "prefill", "decode", "caller"),
    [(mode, *pair) for mode in MODES for pair in MIXED_PAIRS],
)
def test_a_prefill_and_decode_pair_of_mixed_versions(versions, mode, prefill, decode, caller, ipc):
    versions.engine(prefill, f"{ipc}-p", "--mode", mode, "--role", "prefill")
    versions.engine(decode, f"{ipc}-d", "--mode", mode, "--role", "decode")
    web = versions.endpoint(caller, "--prefill", f"{ipc}-p", "--decode", f"{ipc}-d")
    assert streamed_text(web.stream(prompt="which version")) == versions.package(prefill)
    assert_all_works(web)
    wait_until(lambda: web.metrics()["fdcomm_kv_blocks_used"] == 0, "the blocks to come back")


@pytest.mark.parametrize("caller", ["old", "new"])
def test_one_endpoint_shares_its_calls_between_the_versions(versions, caller, ipc):
    versions.engine("old", f"{ipc}-old")
    versions.engine("new", f"{ipc}-new")
    web = versions.endpoint(caller, "--connect", f"{ipc}-old", "--connect", f"{ipc}-new")
    seen = set()

    def both_have_answered():
        chunks = web.stream(prompt="which version", n=4)
        seen.update(streamed_text(chunks, index) for index in range(4))
        return seen == {versions.package("old"), versions.package("new")}

    wait_until(both_have_answered, "both engines to answer")
    assert_all_works(web)


@MIXED
def test_an_engine_is_replaced_by_the_other_version(versions, engine, caller, mode, ipc):
    """What the caller learnt of the first engine must not be held of the second."""
    first = versions.engine(caller, ipc, "--mode", mode)
    web = versions.endpoint(caller, "--connect", ipc)
    assert_large_prompts_and_outputs_arrive(web)
    stream = Sse(web, "cut")
    first.kill()
    versions.engine(engine, ipc, "--mode", mode)
    assert stream.error()["code"] == "unavailable"
    assert_all_works(web.wait_healthy())
