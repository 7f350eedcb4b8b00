"""The steps of a call: the first error ends it, and every ending gives back what it took."""

import contextlib
import logging
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fdcomm
from fdcomm.web.admission import Admission
from fdcomm.web.errors import Disconnected, Refused

from ..engines import count, counted
from ..support import PATIENCE, events, raw_post, running, streamed_text, wait_until
from .rig import NEVER, Raw, endpoint, gauge, outcomes, refusal
from .tooling import ToolEngine

SHORT = {"prompt": "p", "max_tokens": 1}
HELD = {"prompt": "held", "script": [{"wait": "go"}, "done"]}
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def assert_only_a_later_call_runs(web, scripted):
    """The engine takes requests in order, so this shows that none was sent before."""
    with web.pipeline.client.generate("later", max_tokens=1) as stream:
        stream.wait()
    assert [request.prompt for request in scripted.seen] == ["later"]


def test_a_node_that_is_not_the_master_names_it_and_runs_nothing(start, scripted):
    # The address is reserved for documentation, and nothing is sent to it.
    web = start(ips="192.0.2.7, 127.0.0.1", model="m")
    answer = web.complete(model="other", prompt=[])
    assert refusal(answer) == (421, None, "not_master")
    assert "192.0.2.7" in answer[1]["error"]["message"]
    assert web.complete(**SHORT)[0] == 421
    assert [web.call(method, "/v1/streams/x")[0] for method in ("GET", "DELETE")] == [421, 421]
    assert_only_a_later_call_runs(web, scripted)


@pytest.mark.parametrize(
    "ips",
    [
        ["127.0.0.1", "192.0.2.7"],
        "127.0.0.1:8000,192.0.2.7:8000",
        " 127.0.0.1 192.0.2.7\n",
        "http://127.0.0.1:8000/, http://192.0.2.7:8000/",
        "localhost:8000",
        "",
    ],
)
def test_the_node_that_comes_first_is_the_master_however_it_is_written(web, ips):
    fdcomm.Pipeline(web.pipeline.client, ips=ips).check_master()


@pytest.mark.parametrize("node", ["192.0.2.7:8000", "2001:db8::7", "[2001:db8::7]:8000"])
def test_another_master_is_named_as_it_was_written(web, node):
    with pytest.raises(Refused, match=re.escape(node)):
        fdcomm.Pipeline(web.pipeline.client, ips=node).check_master()


@pytest.mark.parametrize("ips", [":8000", "[::1", "10.0.0.1;10.0.0.2"])
def test_ips_without_a_host_stop_the_start(web, ips):
    with pytest.raises(fdcomm.ConfigError, match="ips"):
        fdcomm.Pipeline(web.pipeline.client, ips=ips)


def test_another_model_is_a_404_and_runs_nothing(start, scripted):
    web = start(model="m")
    assert refusal(web.complete(**SHORT, model="other")) == (404, "model", "model_not_found")
    assert_only_a_later_call_runs(web, scripted)
    for name in ("m", "default", None):
        assert web.complete(**SHORT, model=name)[1]["model"] == "m"
    (model,) = web.call("GET", "/v1/models")[1]["data"]
    assert type(model.pop("created")) is int
    assert model == {"id": "m", "root": "m", "object": "model", "owned_by": "fdcomm"}


@pytest.mark.parametrize("wait", [0, 0.02])
def test_overload_is_a_429_that_runs_nothing_and_never_raises_the_limit(start, scripted, wait):
    web = start(max_concurrency=1, max_waiting_time=wait)
    with Raw(web, raw_post(HELD)) as holder:
        scripted.wait_running(1)
        for _ in range(4):
            with web.open("POST", "/v1/completions", SHORT) as response:
                assert (response.status, response.headers["Retry-After"]) == (429, "1")
        assert web.complete(prompt=[])[0] == 400  # validation needs no slot
        assert web.health() == 200
        scripted.gates.add("go")
        assert holder.answer()[0] == 200
    assert len(scripted.seen) == 1
    assert (gauge(web, "admitted_calls"), gauge(web, "waiting_calls")) == (0, 0)
    assert outcomes(web) == {"success": 1, "overloaded": 4, "refused": 1}


def test_waiting_calls_take_their_turns_in_order(start, scripted):
    web = start(max_concurrency=1, max_waiting_time=-1)
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(Raw(web, raw_post(HELD)))]
        scripted.wait_running(1)
        for place in range(1, 5):
            callers.append(stack.enter_context(Raw(web, raw_post({**SHORT, "prompt": str(place)}))))
            wait_until(lambda place=place: gauge(web, "waiting_calls") == place)
        scripted.gates.add("go")
        assert [caller.answer()[0] for caller in callers] == [200] * 5
    assert [request.prompt for request in scripted.seen] == ["held", "1", "2", "3", "4"]


def test_admission_holds_its_limit_while_waits_time_out_and_callers_leave():
    admission = Admission(3, 0.001)
    inside = []
    most = []

    def call(seed):
        dice = random.Random(seed)
        for _ in range(100):
            with contextlib.suppress(fdcomm.Overloaded, Disconnected):
                admission.enter(lambda: dice.random() < 0.7)
                inside.append(seed)
                most.append(len(inside))
                threading.Event().wait(dice.random() / 1000)
                inside.remove(seed)
                admission.leave()

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(call, range(12)))
    assert max(most) == 3
    assert (admission.admitted, len(admission.line)) == (0, 0)


def test_a_failure_before_the_first_token_has_its_true_status_and_frees_the_slot(ipc):
    failures = [
        ({"prompt": {"a": 1}}, 400),
        ({"prompt": "refuse"}, 400),
        ({"prompt": "x" * 3000}, 400),  # too large to send
        ({"prompt": "p", "script": [{"raise": "boom"}]}, 500),
        ({"prompt": "p", "script": [{"logprobs": [5]}]}, 500),
    ]
    one_slot = {"max_concurrency": 1, "max_waiting_time": 0}
    with running(ToolEngine(), ipc, message_bytes=2000), endpoint(ipc, **one_slot) as web:
        for body, status in failures:
            for stream in (False, True):
                assert refusal(web.complete(**body, logprobs=0, stream=stream))[0] == status, body
        assert web.complete(**SHORT)[0] == 200


def test_a_request_that_gets_no_answer_is_a_504_and_is_aborted(start, scripted):
    limits = {"stall_timeout": 0.3, "sync_interval": 0.02}
    web = start(max_concurrency=1, max_waiting_time=0, client_limits=limits)
    web.wait_healthy()
    answer = web.complete(prompt="p", script=[NEVER], stream=True)
    assert refusal(answer) == (504, None, "timeout")
    assert "0.3 s" in answer[1]["error"]["message"]
    assert gauge(web, "admitted_calls") == 0
    scripted.wait_running(0)


def test_total_timeout_ends_a_call_whose_tokens_keep_coming(ipc):
    limits = {"total_timeout": 0.3, "sync_interval": 0.02}
    with running(count, ipc, step_ms=5) as server, endpoint(ipc, client_limits=limits) as web:
        body = {"prompt": "p", "max_tokens": 10**9, "stream": True}
        with web.wait_healthy().open("POST", "/v1/completions", body) as response:
            last_line = response.read().strip().splitlines()[-1]
        assert b'"code":"timeout"' in last_line
        wait_until(lambda: server.metrics()["fdcomm_requests_aborted_total"] == 1)


def keepalive_of(seconds):
    return lambda reply: setattr(reply, "keepalive", seconds)


def test_keepalive_breaks_each_silence_of_a_stream_with_a_comment(web, scripted):
    script = [{"wait": "first"}, "a", {"wait": "second"}, "b"]
    body = {"prompt": "p", "stream": True, "script": script}
    reply = web.pipeline.handle("completions", body, visit=keepalive_of(0.02))
    with contextlib.closing(reply):
        pieces = filter(None, reply)
        assert [next(pieces), next(pieces)] == [b": keepalive\n\n"] * 2
        scripted.gates.add("first")
        assert any(b'"a"' in piece for piece in pieces)
        assert next(pieces) == b": keepalive\n\n"
        scripted.gates.add("second")
        assert b"".join(pieces).endswith(b"data: [DONE]\n\n")


def test_keepalive_leaves_a_prompt_refusal_its_status_and_a_busy_stream_alone(start):
    web = start(keepalive=PATIENCE)
    assert web.complete(prompt="refuse", stream=True)[0] == 400
    with web.open("POST", "/v1/completions", {"prompt": "p", "stream": True}) as response:
        assert b"keepalive" not in response.read()


def test_the_slot_is_free_by_the_time_a_client_sees_done(start):
    pipeline = start(max_concurrency=1, max_waiting_time=0).pipeline
    reply = pipeline.handle("completions", {**SHORT, "stream": True})
    assert any(b"[DONE]" in data for data in reply)  # which stops reading there
    assert pipeline.handle("completions", SHORT)["choices"][0]["text"] == "p0 "


@streamed_or_not
@pytest.mark.parametrize("resumable", [False, True])
def test_a_refusal_of_a_later_prompt_is_a_400_and_aborts_the_earlier_ones(
    web, scripted, monkeypatch, stream, resumable
):
    monkeypatch.setattr("fdcomm.web.chunks.OTHER_PROMPTS_WAIT", 30)
    body = {
        "prompt": ["a", "b", "refuse"],
        "script": ["x", NEVER],
        "stream": stream,
        "resumable": resumable and stream,
    }
    assert refusal(web.complete(**body))[:2] == (400, "prompt")
    assert len(scripted.seen) == 3
    scripted.wait_running(0)


def test_an_error_in_a_stream_is_an_event_after_the_text_and_the_connection_goes_on(web):
    with Raw(
        web, raw_post({"prompt": "p", "script": ["a", "b", {"raise": "boom"}], "stream": True})
    ) as caller:
        *chunks, last = [data for _, data in events(caller.response())]
        assert streamed_text(chunks) == "ab"
        assert refusal((200, last)) == (200, None, "internal_error")
        caller.send(raw_post(SHORT))
        assert caller.answer()[0] == 200


@pytest.mark.parametrize("usage", [{}, {"prompt_tokens": "many", "completion_tokens": 1}])
def test_malformed_usage_fails_its_own_call_cleanly(ipc, usage):
    with fdcomm.Server(ipc) as server, endpoint(ipc) as web, Raw(
        web, raw_post({**SHORT, "stream": True})
    ) as caller:
        request = server.receive(PATIENCE)
        server.send([fdcomm.Output(request.id, "a", finish_reason="stop", usage=usage)])
        assert (
            "bad output" in [data for _, data in events(caller.response())][-1]["error"]["message"]
        )
        assert outcomes(web) == {"error": 1}


def test_a_whole_reply_is_bounded(start, scripted):
    web = start(reply_bytes=50_000)
    assert refusal(web.complete(prompt="p", max_tokens=10**9)) == (400, None, "reply_too_large")
    scripted.wait_running(0)
    assert streamed_text(web.stream(prompt="p", max_tokens=500)) == counted("p", 500)


@pytest.mark.parametrize(
    "body",
    [
        pytest.param({"max_tokens": 10**9, "script": ["a", NEVER]}, id="whole"),
        pytest.param({"stream": True, "script": [NEVER]}, id="streamed, before the first token"),
        pytest.param(
            {"stream": True, "script": [NEVER], "resumable": True},
            id="resumable, before its id is known",
        ),
        pytest.param({"stream": True, "script": ["a", NEVER]}, id="streamed, between tokens"),
        pytest.param({"stream": True, "max_tokens": 10**9}, id="streamed, at full speed"),
    ],
)
def test_a_disconnect_aborts_every_choice_and_frees_the_slot(start, scripted, quick_looks, body):
    web = start()
    with Raw(web, raw_post({"prompt": ["a", "b"], "n": 2, **body})):
        scripted.wait_running(4)
    scripted.wait_running(0)
    wait_until(lambda: outcomes(web) == {"aborted": 1})
    assert gauge(web, "admitted_calls") == 0


def test_a_caller_that_leaves_the_queue_never_runs(start, scripted, quick_looks):
    web = start(max_concurrency=1, max_waiting_time=-1)
    with Raw(web, raw_post(HELD)) as holder:
        scripted.wait_running(1)
        with Raw(web, raw_post(SHORT)):
            wait_until(lambda: gauge(web, "waiting_calls") == 1)
        wait_until(lambda: gauge(web, "waiting_calls") == 0)
        scripted.gates.add("go")
        assert holder.answer()[0] == 200
    assert len(scripted.seen) == 1
    assert outcomes(web) == {"success": 1, "aborted": 1}


def test_closing_a_stream_from_another_thread_wakes_its_reader(start, scripted):
    reply = start().pipeline.handle(
        "completions", {"prompt": "p", "script": ["a", NEVER], "stream": True}
    )
    pieces = iter(reply)
    assert b'"a"' in next(pieces)
    threading.Timer(0.05, reply.close).start()
    assert b"the reply was closed" in b"".join(pieces)


def test_health_and_requests_follow_the_engine(ipc):
    with endpoint(
        ipc, client_limits={"connect_timeout": 0.1, "grace": 0.1, "sync_interval": 0.02}
    ) as web:
        assert refusal(web.call("GET", "/health")) == (503, None, "unavailable")
        with web.open("POST", "/v1/completions", {**SHORT, "stream": True}) as response:
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
        assert web.metrics()["fdcomm_requests_running"] == 0
        with running(count, ipc, step_ms=5):
            web.wait_healthy()
            response = web.open(
                "POST", "/v1/completions", {"prompt": "p", "max_tokens": 10**9, "stream": True}
            )
        with response:
            assert [data for _, data in events(response)][-1]["error"]["code"] == "unavailable"
        wait_until(lambda: web.health() == 503)
        assert gauge(web, "admitted_calls") == 0


def test_no_prompt_is_logged_or_put_in_a_header_or_a_metric(start, caplog):
    web = start(model="m")
    secret = "secret\r\nX-Evil: 1"
    caplog.set_level(logging.DEBUG)
    seen = []
    for extra in ({}, {"stream": True}, {"model": secret}, {"n": 0}, {secret: 1}):
        body = {**SHORT, "prompt": secret, "user": secret, **extra}
        with web.open("POST", "/v1/completions", body) as response:
            seen.append(str(response.headers))
    assert "secret" not in "".join([*seen, caplog.text, *web.metrics()])


# Subclasses


def test_a_subclass_sees_the_steps_in_order_and_can_change_them(start):
    steps = []

    def noted(name):
        def step(self, *arguments):
            steps.append(name)
            return getattr(fdcomm.Pipeline, name)(self, *arguments)

        return step

    names = ["check_master", "check_model", "validate", "admit", "submit", "build_reply", "release"]

    class Polite(type("Noting", (fdcomm.Pipeline,), {name: noted(name) for name in names})):
        def validate(self, call, body):
            if body.get("user") == "mallory":
                raise Refused(403, "not you", "forbidden")
            return super().validate(call, {**body, "prompt": "please"})

    web = start(Polite)
    assert web.complete(**SHORT)[1]["choices"][0]["text"] == "please0 "
    assert steps == names
    assert refusal(web.complete(**SHORT, user="mallory")) == (403, None, "forbidden")
    assert steps[len(names) :] == ["check_master", "check_model"]
    assert outcomes(web) == {"success": 1, "refused": 1}


@streamed_or_not
@pytest.mark.parametrize("step", ["check_model", "validate", "admit", "submit", "build_reply"])
def test_a_step_that_raises_is_a_500_and_leaks_nothing(start, scripted, step, stream):
    def broken(self, *arguments):
        getattr(fdcomm.Pipeline, step)(self, *arguments)
        raise KeyError("private")

    web = start(type("Broken", (fdcomm.Pipeline,), {step: broken}))
    answer = web.complete(prompt="p", script=["a", NEVER] if stream else ["a"], stream=stream)
    assert refusal(answer) == (500, None, "internal_error")
    assert "private" not in answer[1]["error"]["message"]
    assert (gauge(web, "admitted_calls"), outcomes(web)) == (0, {"error": 1})


def test_an_override_with_the_documented_signatures_gets_the_headers_and_passes_all_on(start):
    seen = []

    class Spelt(fdcomm.Pipeline):
        def handle(self, route, body, connected, headers=None, visit=None):
            seen.append(headers["host"])
            return super().handle(route, body, connected, headers, visit)

        def resume(self, call_id, last_event_id, connected, visit=None, once=False):
            seen.append(once)
            return super().resume(call_id, last_event_id, connected, visit, once)

    web = start(Spelt)
    call_id = web.stream(**SHORT, resumable=True)[0]["id"]
    with web.open("GET", f"/v1/streams/{call_id}?once=true") as response:
        assert list(events(response))[-1] == ("done", "[DONE]")
    assert seen == [f"{web.host}:{web.port}", True]


def test_a_subclass_that_replaces_a_step_leaks_nothing(start, scripted):
    class Canned(fdcomm.Pipeline):
        def build_reply(self, reply):
            scripted.wait_running(1)
            return {"canned": True}

    class Unlimited(fdcomm.Pipeline):
        def admit(self, reply, connected):
            pass

    web = start(Canned)
    assert web.complete(prompt="p", script=[NEVER]) == (200, {"canned": True})
    assert gauge(web, "admitted_calls") == 0
    assert start(Unlimited).complete(prompt=["a", "refuse"], script=[NEVER])[0] == 400
    scripted.wait_running(0)
