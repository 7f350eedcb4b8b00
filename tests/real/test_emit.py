"""The short example, which runs `model.generate` on threads."""

import pytest
import torch

import fdcomm
from fdcomm.commands.loading import load_engine

from ..support import PATIENCE, ROOT, running, text_of, until_error
from .models import CHAT, EMIT_EXAMPLE, PROMPTS, SMALL, complete_at_once, serve


@pytest.fixture
def client(ipc):
    with fdcomm.Client(ipc, connect_timeout=PATIENCE) as client:
        yield client


@pytest.fixture(scope="module")
def engine():
    return load_engine(f"{ROOT}/{EMIT_EXAMPLE}", {"model": SMALL})


def on_each_pass(hook):
    """A context manager. The hook runs whenever a model's last layer has."""

    def select(module, *_):
        if type(module) is torch.nn.Linear:  # GPT-2 has no other
            hook()

    return torch.nn.modules.module.register_module_forward_hook(select)


def test_concurrent_prompts_equal_generate(chat_reference):
    asked = chat_reference.chat_prompt([{"role": "user", "content": "What is 2 + 2?"}])
    cases = [(asked, 40), *[(prompt, 8) for prompt in PROMPTS[:3]]]
    bodies = [{"prompt": prompt, "max_tokens": max_tokens} for prompt, max_tokens in cases]
    with serve(CHAT, "--threads", 2, engine=EMIT_EXAMPLE) as (http, _):
        got = complete_at_once(http, bodies)
    assert got == [chat_reference.greedy(*case) for case in cases]


def test_an_error_in_generate_fails_its_request_and_the_next_works(
    ipc, client, engine, small_reference
):
    def run_out_of_memory():
        raise torch.OutOfMemoryError("no room")

    with running(engine, ipc):
        with on_each_pass(run_out_of_memory):
            until_error(client.generate("The"), fdcomm.EngineError, "OutOfMemoryError")
        stream = client.generate("The", temperature=0, max_tokens=4)
        assert text_of(stream) == small_reference.greedy("The", 4)[1]


def test_an_abort_stops_generate(ipc, client, engine):
    passes = []
    with running(engine, ipc, threads=1), on_each_pass(lambda: passes.append(1)):
        with client.generate(PROMPTS[7], temperature=0) as stream:
            next(stream)
        client.generate("The", max_tokens=1).wait()  # it needs the only thread
    assert 2 <= len(passes) < 100  # left alone, the first would fill the context of 1,024


def test_a_reply_that_fills_the_context_ends_with_length(ipc, client, engine):
    with running(engine, ipc):
        outputs = list(client.generate([13] * 1022, temperature=0))
    assert outputs[-1].finish_reason == "length"
    assert outputs[-1].usage["completion_tokens"] == 2
