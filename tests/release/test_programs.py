"""What released programs do, and new names must not capture."""

from types import SimpleNamespace

import fdcomm
from fdcomm.web.errors import Refused

from ..engines import shout
from ..support import running, serving, text_of


def test_names_that_were_options_stay_options(ipc):
    options = {"headers": {"a": "b"}, "said": [1], "total_timeout": 1, "retries": 2}
    with fdcomm.Server(ipc) as server, fdcomm.Client(ipc) as client:
        stream = client.generate("hi", **options)
        assert server.receive(30).options == options
        stream.close()


def test_a_command_of_the_users_wins_over_a_newer_built_in_one(ipc):
    with fdcomm.Server(ipc) as server, fdcomm.Client(ipc) as client:
        server.register("list_requests", lambda: "mine")
        assert client.control("list_requests") == "mine"


def test_a_generator_may_have_a_second_parameter(ipc):
    def model(request, tokenizer=str.split):
        yield from tokenizer(request.prompt)

    with running(model, ipc), fdcomm.Client(ipc) as client:
        assert text_of(client.generate("a b")) == "ab"


def test_a_pipeline_may_override_every_step_with_the_released_arguments(ipc):
    steps = []

    class Watched(fdcomm.Pipeline):
        def handle(self, route, body, connected):
            steps.append("handle")
            return super().handle(route, body, connected)

        def check_master(self):
            steps.append("check_master")
            super().check_master()

        def check_model(self, name):
            steps.append("check_model")
            return super().check_model(name)

        def validate(self, call, body):
            if body.get("user") == "banned":
                raise Refused(403, "this user may not call", "forbidden")
            steps.append("validate")
            requests = super().validate(call, body)
            requests[0].max_tokens = 1
            return requests

        def admit(self, reply, connected):
            steps.append("admit")
            return super().admit(reply, connected)

        def submit(self, reply, requests):
            steps.append("submit")
            return super().submit(reply, requests)

        def build_reply(self, reply):
            steps.append("build_reply")
            return super().build_reply(reply)

        def release(self, reply):
            steps.append(["release", reply.error, len(reply.usages)])
            super().release(reply)

    with running(shout, ipc), fdcomm.Client(ipc) as client, serving(Watched(client)) as http:
        status, body = http.complete(prompt="a b")
        assert status == 200, body
        assert body["choices"][0]["text"] == "A "
        assert steps == [
            "handle",
            "check_master",
            "check_model",
            "validate",
            "admit",
            "submit",
            "build_reply",
            ["release", None, 1],
        ]
        status, body = http.complete(prompt="a", user="banned")
        assert status == 403
        assert body["error"]["code"] == "forbidden"


def test_a_backend_with_only_the_released_methods_serves_resumes_and_deletes(ipc):
    with running(shout, ipc), fdcomm.Client(ipc) as client:
        names = ("generate", "attach", "abort", "control", "check", "metrics", "close")
        backend = SimpleNamespace(**{name: getattr(client, name) for name in names})
        with serving(fdcomm.Pipeline(backend)) as http:
            chunks = http.stream(prompt="a b", resumable=True)
            path = f"/v1/streams/{chunks[0]['id']}"
            with http.open("GET", path) as response:
                assert b"data: [DONE]" in response.read()
            assert http.call("DELETE", path)[0] == 200
            assert http.call("GET", path)[0] == 404
            chat = {"messages": [{"role": "user", "content": "hi"}]}
            chat["tools"] = [{"type": "function", "function": {"name": "f"}}]
            assert http.call("POST", "/v1/chat/completions", chat)[0] == 400


def test_an_engine_may_read_prompt_token_ids_among_its_options(ipc):
    def model(request):
        yield str(request.options["prompt_token_ids"])

    client = fdcomm.Client(ipc)
    with running(model, ipc), client, serving(fdcomm.Pipeline(client)) as http:
        _, reply = http.complete(prompt="", prompt_token_ids=[5, 6])
    assert reply["choices"][0]["text"] == "[5, 6]"
