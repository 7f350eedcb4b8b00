"""The two versions as each other's peers, in real processes."""

import itertools

import pytest

from ..engines import counted
from ..support import events, streamed_text, total, wait_until

MIXED = pytest.mark.parametrize(("engine", "caller"), [("old", "new"), ("new", "old")])
LONG = 200_000  # tokens: far longer than a test, yet they fit in a decode node's blocks


def begin(web, prompt, tokens, **fields):
    body = {"prompt": prompt, "max_tokens": tokens, "stream": True, **fields}
    response = web.open("POST", "/v1/completions", body)
    assert response.status == 200, response.read()
    return response


def assert_replies_are_whole(web):
    chunks = web.stream(prompt=["a", "b"], n=2, max_tokens=600)  # a window is 256
    for index, prompt in enumerate("aabb"):
        assert streamed_text(chunks, index) == counted(prompt, 600)
    assert chunks[-1] == "[DONE]"

    prompt = 'привет 🌍 "\n' * 100_000  # it travels in pieces
    status, body = web.complete(prompt=prompt, max_tokens=2)
    assert status == 200, body
    is_whole = body["choices"][0]["text"] == counted(prompt, 2)  # too long to show
    assert is_whole
    assert body["usage"]["completion_tokens"] == 2


def assert_errors_keep_their_kind(web):
    status, body = web.complete(prompt="refuse")
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    assert web.complete(prompt="fail")[0] == 500


def assert_a_disconnect_aborts(web):
    with begin(web, "endless", LONG) as response:
        next(events(response))
    wait_until(lambda: web.metrics()["fdcomm_requests_running"] == 0, "the abort")


def assert_a_stream_resumes(first, second):
    with begin(first, "r", 400, n=2, resumable=True) as response:
        ids, chunks = zip(*itertools.islice(events(response), 5))
    path = f"/v1/streams/{chunks[0]['id']}"
    with second.open("GET", path, headers={"Last-Event-ID": ids[-1]}) as response:
        assert response.status == 200, response.read()
        chunks = [*chunks, *(data for _, data in events(response))]
    assert streamed_text(chunks, 0) == streamed_text(chunks, 1) == counted("r", 400)
    assert second.call("DELETE", path)[0] == 200
    assert first.call("GET", path)[0] == 404


def assert_all_works(web):
    assert_replies_are_whole(web)
    assert_errors_keep_their_kind(web)
    assert_a_disconnect_aborts(web)
    # Not after the resume: an old engine rejects `attach`, and answers the next sync instead.
    assert total(web.metrics(), "fdcomm_messages_rejected_total") == 0
    assert_a_stream_resumes(web, web)


@MIXED
def test_an_endpoint_uses_an_engine_of_the_other_version(versions, engine, caller, mode, tcp):
    versions.variables["FDCOMM_SECRET"] = "open sesame"
    versions.engine(engine, tcp, "--mode", mode)
    web = versions.endpoint(caller, "--connect", tcp)
    assert streamed_text(web.stream(prompt="which version")) == versions.package(engine)
    assert_all_works(web)


@MIXED
def test_a_program_uses_an_engine_of_the_other_version(versions, engine, caller, mode, ipc):
    versions.engine(engine, ipc, "--mode", mode, "--aggregate")
    assert versions.script(caller, "caller.py", ipc).strip() == versions.package(caller)


def test_a_stream_resumes_on_an_endpoint_of_the_other_version(versions, ipc):
    versions.engine("new", ipc)
    old = versions.endpoint("old", "--connect", ipc)
    new = versions.endpoint("new", "--connect", ipc)
    assert_a_stream_resumes(old, new)
    assert_a_stream_resumes(new, old)


@pytest.mark.parametrize(
    ("prefill", "decode", "caller"), [("new", "old", "old"), ("old", "new", "new")]
)
def test_a_prefill_and_decode_pair_of_mixed_versions(versions, prefill, decode, caller, ipc):
    versions.engine(prefill, f"{ipc}-p", "--role", "prefill")
    versions.engine(decode, f"{ipc}-d", "--role", "decode")
    web = versions.endpoint(caller, "--prefill", f"{ipc}-p", "--decode", f"{ipc}-d")
    assert streamed_text(web.stream(prompt="which version")) == versions.package(prefill)
    assert_all_works(web)
    wait_until(lambda: web.metrics()["fdcomm_kv_blocks_used"] == 0, "the blocks to come back")


def test_an_old_endpoint_goes_on_when_its_engine_is_upgraded(versions, ipc):
    old_engine = versions.engine("old", ipc)
    web = versions.endpoint("old", "--connect", ipc)
    with begin(web, "cut", LONG) as response:
        old_engine.kill()
        versions.engine("new", ipc)
        *_, (_, last) = events(response)
    assert last["error"]["code"] == "unavailable"
    assert_all_works(web.wait_healthy())

    # The old endpoint sends the ids as an option too.
    status, body = web.complete(
        prompt="", prompt_token_ids=[5], return_token_ids=True, max_tokens=2
    )
    assert status == 200, body
    assert body["choices"][0]["token_ids"] == [5, 0, 1]
