"""Stored responses, and the turns that go on from them."""

import contextlib
import threading

import pytest

import fdcomm
from fdcomm.failover import Nodes

from ..support import PATIENCE, in_background, raw_post, running, serving, wait_until
from .rig import NEVER, Raw, endpoint, refusal
from .tooling import FLAT_TOOLS, TWO_CALLS, ToolEngine, sdk, served, typed_events

RESPONSES = "/v1/responses"
LARGE = "x" * 100_000
MANNERS = {
    "whole": {},
    "streamed": {"stream": True},
    "background": {"stream": True, "background": True},
}
in_each_manner = pytest.mark.parametrize("manner", MANNERS.values(), ids=MANNERS)


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    with served(ToolEngine(), store=tmp_path_factory.mktemp("store")) as web:
        yield web


def create(web, **fields):
    return web.call("POST", RESPONSES, {"input": "hi", "script": ["a"], **fields})


def respond(web, **fields):
    """The response at its end. A stream is read only up to its last event, as clients do."""
    if not fields.get("stream"):
        status, response = create(web, **fields)
        assert status == 200, response
        return response
    with web.open("POST", RESPONSES, {"input": "hi", "script": ["a"], **fields}) as sent:
        assert sent.status == 200, sent.read()
        responses = (event["response"] for event in typed_events(sent) if "response" in event)
        return next(each for each in responses if each["status"] != "in_progress")


def references(response):
    return [{"type": "item_reference", "id": item["id"]} for item in response["output"]]


def user(text):
    return {"role": "user", "content": text}


def heard(engine):
    return [message["content"] for message in engine.seen[-1].messages]


def spy_on(monkeypatch, client, method):
    """The list fills with each call's first argument."""
    calls = []
    real = getattr(client, method)

    def spy(first, *arguments, **keywords):
        calls.append(first)
        return real(first, *arguments, **keywords)

    monkeypatch.setattr(client, method, spy)
    return calls


def assert_is_not_stored(web, response):
    assert web.call("GET", f"{RESPONSES}/{response['id']}")[0] == 404
    by_id = create(web, previous_response_id=response["id"])
    assert refusal(by_id) == (400, "previous_response_id", "previous_response_not_found")
    by_item = create(web, input=references(response))
    assert refusal(by_item)[:2] == (400, "input")
    for _, body in (by_id, by_item):
        assert "has no store" in body["error"]["message"]
        assert "whole conversation" in body["error"]["message"]


@in_each_manner
def test_a_turn_goes_on_from_the_previous_one_but_not_from_its_instructions(web, manner):
    first = respond(web, input="one", instructions="Be brief.", script=["1"], **manner)
    second = respond(web, input="two", script=["2"], previous_response_id=first["id"], **manner)
    assert (second["store"], second["previous_response_id"]) == (True, first["id"])
    respond(web, input="three", instructions="Rhyme.", previous_response_id=second["id"])
    assert heard(web.engine) == ["Rhyme.", "one", "1", "two", "2", "three"]
    respond(web, input=None, previous_response_id=first["id"], store=False)
    assert heard(web.engine) == ["one", "1"]


@in_each_manner
def test_references_give_the_engine_what_the_items_themselves_would(web, manner):
    script = [{"reasoning": "hm"}, *TWO_CALLS[:-1], "Wait."]
    first = respond(web, tools=FLAT_TOOLS, script=script, **manner)
    respond(web, input=[user("hi"), *first["output"]])
    _, turn = web.engine.seen[-1].messages
    assert (turn["content"], len(turn["tool_calls"])) == ("Let me see.\nWait.", 2)
    bare_ids = [{"id": item["id"]} for item in first["output"]]
    for items in (references(first), bare_ids):
        respond(web, input=[user("hi"), *items])
        assert web.engine.seen[-1].messages == [user("hi"), turn]


def test_a_turn_reads_and_writes_once_however_long_the_conversation(web, monkeypatch):
    reads = spy_on(monkeypatch, web.pipeline.client, "attach")
    commands = spy_on(monkeypatch, web.pipeline.client, "control")
    items = []
    for number in "01234":
        items.append(user("more"))
        items += references(respond(web, input=items, script=[number]))
    assert heard(web.engine)[1::2] == list("0123")
    assert len(reads) == 4
    assert commands == ["keep_value"] * 5


def test_the_official_client_retrieves_a_foreground_response_as_it_was_given(web):
    openai = pytest.importorskip("openai")
    with sdk(web) as client:
        response = client.responses.create(model="m", input="hi", max_output_tokens=2)
        assert client.responses.retrieve(response.id) == response
        assert client.responses.cancel(response.id) == response
        with pytest.raises(openai.BadRequestError, match="background"):
            client.responses.retrieve(response.id, stream=True)


def test_store_false_a_failure_and_a_caller_that_left_write_nothing(web, monkeypatch, quick_looks):
    commands = spy_on(monkeypatch, web.pipeline.client, "control")
    declined = respond(web, store=False)
    failed = respond(web, script=["a", {"raise": "boom"}], stream=True)
    for response in (declined, failed):
        assert response["store"] is False
        assert_is_not_stored(web, response)
    with Raw(web, raw_post({"input": "hi", "stream": True, "script": ["a", NEVER]}, RESPONSES)):
        web.engine.wait_running(1)
    web.engine.wait_running(0)
    assert commands == []


@pytest.mark.parametrize("stream", [False, True])
def test_with_no_store_it_is_served_and_says_so(start, stream, caplog):
    web = start()
    response = respond(web, stream=stream)
    assert (response["status"], response["store"]) == ("completed", False)
    assert_is_not_stored(web, response)
    assert "not stored" not in caplog.text


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("has_store", [False, True])
def test_every_event_of_a_new_endpoint_says_whether_there_is_a_store(
    tmp_path, has_store, background
):
    body = {"input": "hi", "script": ["a"], "stream": True, "background": background}
    with served(ToolEngine(), store=tmp_path if has_store else None) as web:
        with web.open("POST", RESPONSES, body) as sent:
            said = [event["response"] for event in typed_events(sent) if "response" in event]
        if background:
            said.append(web.call("GET", f"{RESPONSES}/{said[0]['id']}")[1])
    assert {response["store"] for response in said} == {has_store}


@in_each_manner
def test_a_large_input_goes_to_the_store_ahead_and_serves_the_next_turn(web, manner):
    first = respond(web, input=LARGE, script=["1"], **manner)
    assert web.pipeline.client.describe(f"{first['id']}-input")
    respond(web, input="two", previous_response_id=first["id"])
    assert heard(web.engine) == [LARGE, "1", "two"]
    assert web.call("DELETE", f"{RESPONSES}/{first['id']}")[0] == 200
    with pytest.raises(fdcomm.UnknownRequest):
        web.pipeline.client.describe(f"{first['id']}-input")


@pytest.mark.parametrize("ending", [NEVER, {"raise": "boom"}], ids=["left", "failed"])
def test_an_input_that_went_ahead_is_removed_if_no_response_follows(web, quick_looks, ending):
    body = {"input": LARGE, "stream": True, "script": ["a", {"wait": str(ending)}, ending]}
    with web.open("POST", RESPONSES, body) as sent:
        key = next(typed_events(sent))["response"]["id"] + "-input"
        assert web.pipeline.client.describe(key)
        web.engine.gates.add(str(ending))

    def is_gone():
        try:
            web.pipeline.client.describe(key)
        except (fdcomm.UnknownRequest, fdcomm.Aborted):
            return True

    wait_until(is_gone)


def test_an_engine_that_is_blocked_holds_up_no_response_of_another(web, monkeypatch):
    clients = [fdcomm.Client(web.address), fdcomm.Client(web.address)]
    thawed = threading.Event()
    gave_up = []

    def block(*_, **__):
        gave_up.append(not thawed.wait(PATIENCE))

    monkeypatch.setattr(clients[1], "control", block)
    with Nodes(clients) as nodes, serving(fdcomm.Pipeline(nodes)) as both:
        wait_until(lambda: nodes.vitals()["up"] == 2)
        assert respond(both)["store"] is True
        assert not gave_up
        thawed.set()


def test_a_store_that_fails_is_logged_and_holds_up_no_other_call(web, monkeypatch, caplog):
    others = []

    def fail_after_another_call(*_, **__):
        others.append(web.complete(prompt="p", max_tokens=2)[0])
        raise fdcomm.Overloaded("the disk is full")

    monkeypatch.setattr(web.pipeline.client, "control", fail_after_another_call)
    assert respond(web, stream=True)["store"] is False
    assert others == [200]
    assert "the disk is full" in caplog.text


def test_many_that_end_at_once_are_all_stored(web):
    script = [{"wait": "all"}, "a"]
    calls = [in_background(respond, web, script=script) for _ in range(40)]
    web.engine.wait_running(40)
    web.engine.gates.add("all")
    assert [call.result()["store"] for call in calls] == [True] * 40


@in_each_manner
def test_deleting_one_leaves_nothing_of_it_but_what_later_turns_were_given(web, manner):
    first = respond(web, input="one", script=["1"], **manner)
    second = respond(web, input="two", script=["2"], previous_response_id=first["id"])
    path = f"{RESPONSES}/{first['id']}"
    assert web.call("DELETE", path)[0] == 200
    assert web.call("DELETE", path)[0] == 404
    assert_is_not_stored(web, first)
    with pytest.raises(fdcomm.UnknownRequest):
        web.pipeline.client.describe(f"{first['id']}-input")
    respond(web, input="three", previous_response_id=second["id"])
    assert heard(web.engine) == ["one", "1", "two", "2", "three"]


def test_a_background_response_that_has_not_finished_is_no_previous_one(web):
    with contextlib.closing(
        web.open(
            "POST", RESPONSES, {"input": "hi", "script": ["a", NEVER], **MANNERS["background"]}
        )
    ) as sent:
        response_id = next(typed_events(sent))["response"]["id"]
    answer = create(web, previous_response_id=response_id)
    assert refusal(answer)[:2] == (400, "previous_response_id")
    assert "is running" in answer[1]["error"]["message"]
    web.call("POST", f"{RESPONSES}/{response_id}/cancel")
    assert create(web, previous_response_id=response_id)[0] == 400


def test_a_reference_that_names_nothing_is_a_400(web):
    (item,) = respond(web)["output"]
    for item_id in (item["id"] + "1", "msg_1", "", "x" * 5000, 7, None, [item["id"]]):
        answer = create(web, input=[{"type": "item_reference", "id": item_id}])
        assert refusal(answer)[:2] == (400, "input"), item_id
    for response_id in (item["id"], "", "x" * 5000, 7, ["a"]):
        answer = create(web, previous_response_id=response_id)
        assert refusal(answer)[:2] == (400, "previous_response_id"), response_id


def test_what_a_call_reads_from_the_store_is_bounded_as_a_body_is(web):
    long = respond(web, script=["x" * 3000])
    longer = respond(web, input="x" * 3000, previous_response_id=long["id"])
    with endpoint(web.address, body_bytes=5000) as small:
        assert create(small, input=references(long))[0] == 200
        for body in ({"input": references(long) * 2}, {"previous_response_id": longer["id"]}):
            status, answer = create(small, **body)
            assert status == 400
            assert "body_bytes" in answer["error"]["message"]


@in_each_manner
def test_any_engine_of_the_store_goes_on_with_a_conversation(ipc, tmp_path, manner):
    with running(ToolEngine(), ipc + "1", store=tmp_path), running(
        ToolEngine(), ipc, store=tmp_path
    ):
        clients = [fdcomm.Client(ipc + "1"), fdcomm.Client(ipc)]
        with Nodes(clients) as nodes, serving(fdcomm.Pipeline(nodes)) as both:
            wait_until(lambda: nodes.vitals()["up"] == 2)
            first = respond(both, input="one", script=["1"], **manner)
    with served(ToolEngine(), store=tmp_path) as later:
        respond(later, input="two", previous_response_id=first["id"])
        assert heard(later.engine) == ["one", "1", "two"]


def test_a_background_response_with_only_the_settings_of_release_1_1_is_served(web):
    response_id = "resp_" + "1" * 32
    call = {"model": "m", "id": response_id, "background": True, "settings": {"tools": []}}
    meta = {"route": "responses", "call": call}
    web.pipeline.client.submit("p", id=f"{response_id}-0", meta=meta, script=["a"])
    with web.open("GET", f"{RESPONSES}/{response_id}?stream=true") as sent:
        response = list(typed_events(sent))[-1]["response"]
    assert (response["status"], response["text"]) == ("completed", {"format": {"type": "text"}})
