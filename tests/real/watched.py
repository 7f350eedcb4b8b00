"""The example, telling of each forward pass, so that a test can see which node computed what."""

import os

from docs.examples.transformers_engine import TransformersEngine


class WatchedEngine(TransformersEngine):
    def __init__(self, model):
        super().__init__(model)
        self._model.register_forward_pre_hook(_tell)


def _tell(_, given):
    os.write(2, f"node {os.getpid()} computes {given[0].numel()} tokens\n".encode())
