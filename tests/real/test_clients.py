"""Other people's clients, each pointed at a server on loopback."""

import json
import sys
from pathlib import Path

import pytest
from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings

from ..support import Process, run
from .models import CHAT, LOAD_TIME, SMALL

HERE = Path(__file__).parent


def run_program(name, *arguments, cwd):
    run(Path(sys.executable).with_name(name), *arguments, cwd=cwd, timeout=LOAD_TIME)


def evaluate(folder, backend, arguments):
    """The log-likelihood of each answer of the task, and whether it is the greedy one."""
    model = ["--model", backend, "--model_args", arguments, "--device", "cpu", "--batch_size", 4]
    task = ["--tasks", "facts", "--include_path", HERE / "task"]
    output = ["--log_samples", "--output_path", folder]
    run_program("lm-eval", "run", *model, *task, *output, cwd=HERE / "task")
    [samples] = folder.rglob("samples_facts_*.jsonl")
    answers = []
    for line in samples.read_text().splitlines():
        answers += json.loads(line)["filtered_resps"]
    return [float(score) for score, _ in answers], [str(greedy) for _, greedy in answers]


def test_lm_eval_scores_as_with_its_own_backend(small_server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    endpoint = f"model={SMALL},base_url={small_server.url}/v1/completions,max_retries=1"
    scores, greedy = evaluate(tmp_path / "http", "local-completions", endpoint)
    own_scores, own_greedy = evaluate(tmp_path / "own", "hf", f"pretrained={SMALL},dtype=float32")
    assert len(scores) == 18
    assert scores == pytest.approx(own_scores, abs=1e-3)
    assert greedy == own_greedy
    assert set(greedy) == {"True", "False"}


def test_guidellm_finishes_without_errors(chat_server, tmp_path):
    settings = {
        "backend": f"kind=openai_http,target={chat_server.url}",
        "tokenizer": f"kind=huggingface_auto,model={CHAT}",
        "data": "kind=synthetic_text,prompt_tokens=24,output_tokens=8",
        "profile": "kind=concurrent,streams=4",
        "constraint": "kind=max_requests,count=12",
        "output": "kind=json,path=report.json",
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    run_program("guidellm", "run", *flags, cwd=tmp_path)
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert benchmark["metrics"]["request_totals"] == {
        "successful": 12,
        "errored": 0,
        "incomplete": 0,
        "total": 12,
    }
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] == [8] * 12


@pytest.fixture(scope="module")
def ngram():
    with Process("serve", "--port", 0) as process:
        yield process.http()


def test_langchain_completes_one_prompt_several_and_a_stream(ngram):
    prompts = ["The", "A function", "If the"]
    settings = {"seed": 1, "max_tokens": 12, "temperature": 0.7}
    expected = [
        ngram.complete(prompt=prompt, **settings)[1]["choices"][0]["text"] for prompt in prompts
    ]
    assert len(set(expected)) == 3
    llm = OpenAI(base_url=f"{ngram.url}/v1", max_retries=0, **settings)
    assert llm.invoke(prompts[0]) == "".join(llm.stream(prompts[0])) == expected[0]
    assert llm.batch(prompts) == expected


def test_langchain_chats_whole_and_streamed(ngram):
    messages = [{"role": "user", "content": "What is a class?"}]
    settings = {"seed": 1, "max_tokens": 12}
    _, expected = ngram.call("POST", "/v1/chat/completions", {"messages": messages, **settings})
    llm = ChatOpenAI(base_url=f"{ngram.url}/v1", max_retries=0, stream_usage=True, **settings)
    first, *rest = llm.stream(messages)
    for reply in llm.invoke(messages), sum(rest, first):
        assert reply.content == expected["choices"][0]["message"]["content"] != ""
        assert reply.usage_metadata["total_tokens"] == expected["usage"]["total_tokens"]


def test_langchain_embeds(ngram):
    texts = ["a list of items", "the class of an object"]
    _, body = ngram.call("POST", "/v1/embeddings", {"input": texts})
    expected = [each["embedding"] for each in body["data"]]
    embeddings = OpenAIEmbeddings(
        base_url=f"{ngram.url}/v1", max_retries=0, check_embedding_ctx_length=False
    )
    assert embeddings.embed_documents(texts) == [pytest.approx(vector) for vector in expected]
    assert embeddings.embed_query(texts[1]) == pytest.approx(expected[1]) != expected[0]
