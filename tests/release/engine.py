"""An engine for either version. It counts as `tests.engines.count` does, unless asked otherwise."""

import fdcomm


class Counter(fdcomm.Engine):
    capabilities = ["token_ids"]

    def __init__(self):
        self.requests = {}
        self.numbers = {}

    def add(self, request):
        if request.prompt == "refuse":
            raise fdcomm.InvalidRequest("too long", "prompt", "context_length_exceeded")
        self.requests[request.id] = request
        self.numbers[request.id] = 0

    def step(self):
        return [self.next_output(request) for request in self.requests.values()]

    def next_output(self, request):
        number = self.numbers[request.id]
        self.numbers[request.id] += 1
        if request.prompt == "which version":
            return fdcomm.Output(request.id, fdcomm.__file__, finish_reason="stop")
        if request.prompt == "fail" and number == 3:
            return fdcomm.Output(request.id, error=fdcomm.EngineError("it failed"))
        return fdcomm.Output(request.id, f"{request.prompt}{number} ", [number])

    def remove(self, request_id):
        del self.requests[request_id]
        del self.numbers[request_id]

    def export(self, request_id):
        """The prompt stands for the KV cache, so a large prompt makes a large transfer."""
        return self.numbers[request_id], [self.requests[request_id].prompt.encode()]

    def adopt(self, request, state, buffers):
        assert bytes(buffers[0]) == request.prompt.encode()
        self.requests[request.id] = request
        self.numbers[request.id] = state
