"""LitServe, streaming and batched, around the same fake engine.

It has no completions route of its own, so the API writes the events, from a template: the
cheapest way that it offers. LitServe sends no telemetry, and `processes` turns FastAPI's off.
"""

import argparse
import time
import uuid

import litserve

from .work import WORDS


class Completions(litserve.LitAPI):
    def decode_request(self, request):
        envelope = (
            f'"id":"cmpl-{uuid.uuid4()}","object":"text_completion","created":{int(time.time())}'
        )
        head = f'data: {{{envelope},"model":"default","choices":[{{"index":0,"logprobs":null,'
        return head, request["max_tokens"]

    def predict(self, batch):
        (tokens,) = {
            tokens for _, tokens in batch
        }  # a batch ends together, and the load has one length
        for number in range(tokens):
            reason = '"length"' if number == tokens - 1 else "null"
            yield [
                f'{head}"text":"{WORDS[number % len(WORDS)]}","finish_reason":{reason}}}]}}\n\n'
                for head, _ in batch
            ]
        yield ["data: [DONE]\n\n"] * len(batch)

    def encode_response(self, steps):
        yield from steps


def main():
    parser = argparse.ArgumentParser(description="LitServe on 127.0.0.1.")
    parser.add_argument("--port", type=int, required=True)
    port = parser.parse_args().port
    api = Completions(
        max_batch_size=256, batch_timeout=0.05, api_path="/v1/completions", stream=True
    )
    server = litserve.LitServer(api, accelerator="cpu", devices=1, timeout=False)
    server.run(
        host="127.0.0.1",
        port=port,
        log_level="warning",
        generate_client_file=False,
        access_log=False,
    )


if __name__ == "__main__":
    main()
