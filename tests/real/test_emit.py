"""The short example, which runs `model.generate` on threads."""

import pytest
import torch

import fdcomm

from ..support import PATIENCE, running, text_of, until_error
from .models import EMIT_EXAMPLE, PROMPTS, SMALL, load


@pytest.fixture
def client(ipc):
    with fdcomm.Client(ipc, connect_timeout=PATIENCE) as client:
        yield client


@pytest.fixture(scope="module")
def engine():
    return load(SMALL, EMIT_EXAMPLE)


def on_each_pass(hook):
    """A context manager. The hook runs whenever a model's last layer has."""

    def select(module, *_):
        if type(module) is torch.nn.Linear:  # GPT-2 has no other
            hook()

    return torch.nn.modules.module.register_module_forward_hook(select)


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
