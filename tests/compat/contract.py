"""What a real FastDeploy reads in a request and in a result: keys, types and ranges.

The facts are from its source, under `fastdeploy/`. None of that code runs here.

    engine/sampling_params.py              PaddlePaddle/FastDeploy 005ec80
    input/base_processor.py                PaddlePaddle/FastDeploy 01eb97c
    engine/request.py                      PaddlePaddle/FastDeploy 00af188
    entrypoints/engine_client.py           JaqEst/FastDeploy 318accc
    worker/gpu_model_runner.py             PaddlePaddle/FastDeploy 000f2bf
    entrypoints/openai/serving_chat.py     zeroRains/FastDeploy e7548b8
"""

MAX_MODEL_LEN = 4096  # of the model that the tests imagine


def integer(least, most=2**63):
    return lambda value: type(value) is int and least <= value <= most


def number(least, most=float("inf")):
    return lambda value: type(value) in (int, float) and least <= value <= most


def of(*kinds):
    return lambda value: type(value) in kinds


def or_none(rule):
    return lambda value: value is None or rule(value)


def token_ids(value):
    return type(value) is list and all(map(integer(0), value))


def triple(value):
    ids, logprobs, ranks = value
    same_shape = [len(row) for row in ids] == [len(row) for row in logprobs]
    return same_shape and len(ranks) == len(ids) and all(map(token_ids, ids))


TIME = number(1e9)  # seconds since the epoch

# The worker copies each of these into a tensor, and a missing one is None there.
REQUEST = {
    "request_id": of(str),
    "metrics": of(dict),
    "temperature": number(1e-5),
    "top_p": number(1e-5, 1),
    "top_k": integer(-1),
    "min_p": number(0, 1),
    "repetition_penalty": number(1e-9),
    "frequency_penalty": number(-2, 2),
    "presence_penalty": number(-2, 2),
    "min_tokens": integer(0),
}
# These too, but a client can fill them in only if it knows the model.
REQUEST_FOR_A_MODEL = {
    "prompt_token_ids": token_ids,
    "prompt_token_ids_len": integer(1),
    "eos_token_ids": token_ids,
    "max_tokens": integer(1, MAX_MODEL_LEN - 1),
}
REQUEST_METRICS = {"arrival_time": TIME, "preprocess_start_time": TIME, "preprocess_end_time": TIME}
GUIDES = {
    "guided_json": of(dict, str),
    "guided_regex": of(str),
    "guided_choice": of(list),
    "guided_grammar": of(str),
    "guided_json_object": of(bool),
    "structural_tag": of(str),
}
REQUEST_MAY_HAVE = {
    **REQUEST_FOR_A_MODEL,
    **REQUEST_METRICS,
    **GUIDES,
    "prompt": of(str),
    "messages": of(list),
    "seed": integer(0, 922337203685477580),
    "logprobs": integer(0, 20),
    "stop": of(list),
    "stop_token_ids": token_ids,  # the worker reads them only beside stop_seqs_len
    "enable_thinking": of(bool),
    "reasoning_max_tokens": integer(0),
    "pooling_params": of(dict),
    "zmq_worker_pid": integer(0),
    "fdcomm": of(dict),  # ours; it ignores a key that it doesn't know
}

# `RequestOutput.from_dict` raises on a key that it doesn't know.
RESULT = {"request_id": of(str), "finished": of(bool), "error_code": integer(200, 599)}
FAILURE = {"error_msg": of(str), "outputs": of(type(None)), "metrics": of(type(None))}
SUCCESS = {
    "outputs": of(dict),
    "metrics": of(dict),
    "error_msg": of(type(None)),
    "prompt": or_none(of(str)),
    "prompt_token_ids": token_ids,
    "num_cached_tokens": integer(0),
}
OUTPUTS = {
    "index": integer(0),
    "send_idx": integer(0),
    "token_ids": token_ids,
    "top_logprobs": or_none(triple),
    "draft_top_logprobs": or_none(triple),
}
RESULT_METRICS = {
    "arrival_time": TIME,
    "inference_start_time": TIME,
    "engine_recv_latest_token_time": TIME,
    "first_token_time": or_none(number(0)),
}
LAST_RESULT_METRICS = {"request_start_time": TIME}


def check(rules, fields):
    for name, rule in rules.items():
        assert name in fields, f"FastDeploy reads {name}"
        assert rule(fields[name]), f"FastDeploy can't take {fields[name]!r} as {name}"


def check_request(request, knows_model=True):
    check(REQUEST, request)
    check(REQUEST_METRICS, request["metrics"])
    check({name: REQUEST_MAY_HAVE[name] for name in request.keys() - REQUEST.keys()}, request)
    assert len(request.keys() & GUIDES.keys()) <= 1
    if knows_model:
        check(REQUEST_FOR_A_MODEL, request)
        length = len(request["prompt_token_ids"])
        assert request["prompt_token_ids_len"] == length
        assert length + request["min_tokens"] < MAX_MODEL_LEN
        assert length + request["max_tokens"] <= MAX_MODEL_LEN
        assert request["min_tokens"] <= request["max_tokens"]
        assert request.get("reasoning_max_tokens", 0) <= request["max_tokens"]
    return request


def check_result(result):
    failed = result["error_code"] != 200
    rules = {**RESULT, **(FAILURE if failed else SUCCESS)}
    check(rules, result)
    assert result.keys() == rules.keys()
    if failed:
        assert result["finished"]
        return result
    check(RESULT_METRICS, result["metrics"])
    if result["finished"]:
        check(LAST_RESULT_METRICS, result["metrics"])
    check({"data": of(list)} if "data" in result["outputs"] else OUTPUTS, result["outputs"])
    return result
