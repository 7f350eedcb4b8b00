"""A stream of the example outlives its engine."""

import os
import signal

from ..faults import proc
from ..support import choices_of, events, streamed_text
from .models import CHAT, PROMPTS, serve

TOKENS = 48


def test_streams_equal_generate_though_the_engine_is_killed(chat_reference):
    prompts = [PROMPTS[1], PROMPTS[4]]  # the second goes on in characters of several tokens
    body = {"prompt": prompts, "max_tokens": TOKENS, "temperature": 0, "return_token_ids": True}
    chunks = []
    with serve(CHAT, "--retries", 1) as (http, process):
        [engine] = proc.children(process.pid)
        with http.open("POST", "/v1/completions", {**body, "stream": True}) as response:
            for _, chunk in events(response):
                chunks.append(chunk)
                if len(chunks) == 12:
                    os.kill(engine, signal.SIGKILL)
        assert http.metrics()["fdcomm_retries_total"] == len(prompts)
    assert chunks[-1] == "[DONE]"
    for index, prompt in enumerate(prompts):
        _, *choices = choices_of(chunks, index)  # the first holds the prompt's ids
        tokens = [token for choice in choices for token in choice["token_ids"]]
        got = tokens, streamed_text(chunks, index), choices[-1]["finish_reason"]
        assert got == chat_reference.greedy(prompt, TOKENS)
