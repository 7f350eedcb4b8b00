"""The endpoint as users run it: `fdcomm serve`, with OpenAI's own client in front."""

import contextlib
import os
import resource
import signal
from pathlib import Path

import pytest

from ..engines import counted
from ..support import MODES, Process, events, streamed_text, wait_until
from .rig import HI, Raw, post

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:tests.web")

SAMPLED = {"model": "tiny", "max_tokens": 12, "seed": 5, "extra_body": {"ignore_eos": True}}
needs_proc = pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="it reads /proc")


@pytest.fixture(scope="module")
def openai():
    return pytest.importorskip("openai")


@pytest.fixture(scope="module", params=MODES)
def client(request, openai):
    with Process(
        "serve", "--port", 0, "--mode", request.param, "--model", "tiny", "--api-key", "key"
    ) as process:
        http_client = openai.DefaultHttpxClient(
            trust_env=False
        )  # a proxy in the environment is not for loopback
        url = process.http().url + "/v1"
        with openai.OpenAI(
            base_url=url, api_key="key", max_retries=0, http_client=http_client
        ) as client:
            yield client


def test_openai_gets_the_same_completions_whole_and_streamed(client):
    call = {"prompt": ["The", "A class"], "n": 2, "logprobs": 2, **SAMPLED}
    whole = client.completions.create(**call)
    *chunks, last = client.completions.create(
        **call, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert (
            "".join(part.text for part in parts) == choice.text == "".join(choice.logprobs.tokens)
        )
        assert (len(parts), parts[-1].finish_reason, choice.finish_reason) == (
            12,
            "length",
            "length",
        )
    assert last.usage == whole.usage
    assert whole.usage.completion_tokens == 48


def test_openai_gets_the_same_chat_whole_and_through_its_stream_helper(client):
    call = {"messages": HI, "n": 3, "logprobs": True, "top_logprobs": 1, **SAMPLED}
    whole = client.chat.completions.create(**call)
    with client.chat.completions.stream(**call, stream_options={"include_usage": True}) as stream:
        streamed = (
            stream.until_done().current_completion_snapshot
        )  # get_final_completion() raises on "length"

    def said(completion):
        return [
            (
                choice.message.role,
                choice.message.content,
                [entry.logprob for entry in choice.logprobs.content],
            )
            for choice in completion.choices
        ]

    assert said(streamed) == said(whole)
    assert [(role, len(scores)) for role, _, scores in said(whole)] == [("assistant", 12)] * 3
    assert streamed.usage.completion_tokens == 36


def test_openai_gets_embeddings_and_models(client):
    packed = client.embeddings.create(model="tiny", input=["a class", "a loop"])
    floats = client.embeddings.create(model="tiny", input="a loop", encoding_format="float")
    assert packed.data[1].embedding == pytest.approx(floats.data[0].embedding)
    assert packed.data[0].embedding != packed.data[1].embedding
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_openai_raises_the_right_errors(client, openai):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="tiny", prompt="a", max_tokens=10**6, stream=True)
    assert (caught.value.param, caught.value.code) == ("prompt", "context_length_exceeded")
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_openai_raises_on_an_error_event_after_giving_the_text(web, openai):
    texts, script = [], {"script": ["a", "b", {"raise": "boom"}]}
    client = openai.OpenAI(
        base_url=web.url + "/v1",
        api_key="-",
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
    with client, pytest.raises(openai.APIError, match="boom"):
        for chunk in client.completions.create(
            model="m", prompt="p", stream=True, extra_body=script
        ):
            texts.append(chunk.choices[0].text)
    assert texts == ["a", "b"]


COUNT = ("serve", "--port", 0, "--engine", "tests.engines:count")


def descriptors(pid):
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            targets.append(os.readlink(link))
    return targets


@needs_proc
def test_1100_connections_stream_together_on_one_descriptor_each():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 2048:
        pytest.skip("this machine allows too few descriptors")
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        process = stack.enter_context(Process(*COUNT, "--max-concurrency", 1100, "--step-ms", 10))
        web = process.http()
        before = len(descriptors(process.pid))
        callers = [stack.enter_context(Raw(web)) for _ in range(1100)]
        for number, caller in enumerate(callers):
            caller.send(post({"prompt": f"{number}:", "max_tokens": 3, "stream": True}))
        for number, caller in enumerate(callers):
            assert streamed_text([data for _, data in events(caller.response())]) == counted(
                f"{number}:", 3
            )
        assert 1100 <= len(descriptors(process.pid)) <= before + 1100

        # The highest of them notices a disconnect too, with the real interval between looks.
        with callers[-1]:
            callers[-1].send(post({"prompt": "p", "max_tokens": 10**9}))
            wait_until(lambda: web.metrics()["fdcomm_requests_running"] == 1)
        wait_until(lambda: web.metrics()['fdcomm_requests_total{outcome="aborted"}'] == 1)
        assert "Traceback" not in process.output


@pytest.fixture(scope="module")
def workers():
    if not os.path.exists("/proc/self/fd"):
        pytest.skip("it reads /proc")
    with Process(*COUNT, "--workers", 2) as process:
        web = process.http()
        web.pid = process.pid
        yield web


def worker_pids(parent):
    pids = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_child = f"\nPPid:\t{parent}\n" in (entry / "status").read_text(errors="replace")
            if is_child and b"\0http\0" in (entry / "cmdline").read_bytes():
                pids.append(int(entry.name))
    return pids


def connection_to(web, pid):
    """Connect again and again, until this worker holds the connection's other end."""

    def attempt():
        caller = Raw(web, b"GET /v1/models HTTP/1.1\r\n\r\n")
        caller.answer()
        ends = [f":{port:04X}" for port in (web.port, caller.socket.getsockname()[1])]
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        sockets = {f"socket:[{row[9]}]" for row in rows if [row[1][-5:], row[2][-5:]] == ends}
        return caller if sockets.intersection(descriptors(pid)) else caller.__exit__()

    return wait_until(attempt, "that worker to accept")


def test_a_stream_resumes_on_another_worker(workers):
    web, pids = workers, worker_pids(workers.pid)
    with connection_to(web, pids[0]) as first, connection_to(web, pids[1]) as second:
        first.send(post({"prompt": ["a", "b"], "max_tokens": 4, "stream": True, "resumable": True}))
        uncut = list(events(first.response()))
        for cut, (after, chunk) in enumerate(uncut[:-1], 1):
            second.send(
                f"GET /v1/streams/{chunk['id']} HTTP/1.1\r\nLast-Event-ID: {after}\r\n\r\n".encode()
            )
            chunks = [data for _, data in (*uncut[:cut], *events(second.response()))]
            assert [streamed_text(chunks, index) for index in (0, 1)] == [
                counted("a", 4),
                counted("b", 4),
            ]


def test_counters_add_up_over_workers_and_never_go_back_even_when_one_is_killed(workers):
    web, pids = workers, worker_pids(workers.pid)
    seen = dict(web.metrics())
    base = seen["fdcomm_completion_tokens_total"]

    def tokens_counted(caller):
        caller.send(b"GET /metrics HTTP/1.1\r\n\r\n")
        for line in caller.response().read().decode().splitlines():
            name, _, value = line.rpartition(" ")
            if (
                name.partition("{")[0].endswith(("_total", "_count", "_bucket", "_sum"))
                and line[0] != "#"
            ):
                assert float(value) >= seen.get(name, 0), name
                seen[name] = float(value)
        return seen["fdcomm_completion_tokens_total"] - base

    with connection_to(web, pids[0]) as first, connection_to(web, pids[1]) as second:
        for caller, tokens in ((first, 1), (second, 10)):
            caller.send(post({"prompt": "p", "max_tokens": tokens}))
            caller.answer()
        wait_until(lambda: [tokens_counted(caller) for caller in (first, second)] == [11, 11])
        os.kill(pids[1], signal.SIGKILL)
        assert tokens_counted(first) == 11
        replacement = wait_until(lambda: set(worker_pids(web.pid)) - set(pids)).pop()
        with connection_to(web, replacement) as third:
            assert [tokens_counted(caller) for caller in (third, first)] == [11, 11]
