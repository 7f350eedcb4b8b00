"""Other people's clients, each pointed at a server on loopback."""

import asyncio
import json
from pathlib import Path

import agents
import lm_eval
import openai
import pytest
import requests
import tiktoken
from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings
from lm_eval.tasks import TaskManager

import fdcomm
from fdcomm.engine.ngram import NgramEngine

from ..engine.rig import over_http
from ..support import python
from .models import CHAT, LOAD_TIME, SMALL

TASK = Path(__file__).parent / "task"

agents.set_tracing_disabled(True)  # or it would send each run to OpenAI


@pytest.fixture
def evaluate(monkeypatch, tmp_path):
    """Runs a task of lm-eval's, and returns its answers."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    monkeypatch.chdir(TASK)

    def evaluate(task, backend, arguments):
        tasks = TaskManager(include_path=str(TASK), include_defaults=False)
        results = lm_eval.simple_evaluate(
            backend, arguments, [task], batch_size=4, device="cpu", task_manager=tasks
        )
        return [each for sample in results["samples"][task] for each in sample["filtered_resps"]]

    return evaluate


def guidellm(http, folder, count):
    """Its report on that many requests."""
    settings = {
        "backend": f"kind=openai_http,target={http.url}",
        "tokenizer": f"kind=huggingface_auto,model={CHAT}",
        "data": "kind=synthetic_text,prompt_tokens=24,output_tokens=8",
        "profile": "kind=concurrent,streams=4",
        "constraint": f"kind=max_requests,count={count}",
        "output": "kind=json,path=report.json",
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    python("-m", "tests.real.run_guidellm", "run", *flags, cwd=folder, timeout=LOAD_TIME)
    [benchmark] = json.loads((folder / "report.json").read_text())["benchmarks"]
    return benchmark


# Each client, on its defaults, against a function of one line


@pytest.fixture
def refusals(monkeypatch):
    """The message of each 400 that the endpoint gives, as some clients show only the status."""
    messages = []

    def handle(*arguments, **keywords):
        try:
            return original(*arguments, **keywords)
        except fdcomm.InvalidRequest as error:
            messages.append(str(error))
            raise

    original = fdcomm.Pipeline.handle
    monkeypatch.setattr(fdcomm.Pipeline, "handle", handle)
    return messages


@pytest.fixture(scope="module")
def one_line():
    with over_http(lambda request: "Hello") as http:
        yield http


def test_the_official_sdk_on_its_defaults(one_line):
    client = openai.OpenAI(base_url=f"{one_line.url}/v1")
    chat = client.chat.completions.create(
        model="default", messages=[{"role": "user", "content": "Hi"}]
    )
    assert chat.choices[0].message.content == "Hello"
    assert client.completions.create(model="default", prompt="Hi").choices[0].text == "Hello"
    assert client.responses.create(model="default", input="Hi").output_text == "Hello"


@pytest.mark.parametrize("api", ["responses", "chat_completions"])
def test_the_agents_sdk_on_its_defaults(one_line, api):
    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{one_line.url}/v1") as client:
            provider = agents.OpenAIProvider(openai_client=client, use_responses=api == "responses")
            # With no model named, it sends its default model's verbosity and reasoning effort.
            settings = agents.RunConfig(model_provider=provider)
            return await agents.Runner.run(agents.Agent("helper"), "Hi", run_config=settings)

    assert asyncio.run(ask()).final_output == "Hello"


@pytest.mark.parametrize("kind", [OpenAI, ChatOpenAI])
def test_langchain_on_its_defaults(one_line, kind):
    llm = kind(base_url=f"{one_line.url}/v1")
    for replies in [llm.invoke("Hi")], llm.stream("Hi"):
        assert "".join(getattr(reply, "content", reply) for reply in replies) == "Hello"


def test_langchains_embeddings_on_their_defaults_are_told_to_send_text(monkeypatch):
    def embed(request):
        return fdcomm.Output("", embedding=[float(len(request.prompt))])

    embed.capabilities = ["embeddings"]
    # The real vocabulary would be downloaded from OpenAI.
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda name: encoding)
    with over_http(embed) as http:
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            OpenAIEmbeddings(base_url=f"{http.url}/v1").embed_query("cat")
        as_told = OpenAIEmbeddings(base_url=f"{http.url}/v1", check_embedding_ctx_length=False)
        assert as_told.embed_query("cat") == [3.0]


def test_lm_eval_on_its_defaults_is_told_to_send_text(one_line, evaluate, refusals):
    endpoint = f"model={SMALL},base_url={one_line.url}/v1/completions,max_retries=1"
    with pytest.raises(requests.HTTPError, match="400"):
        evaluate("endings", "local-completions", endpoint)
    assert "send text" in refusals[-1]
    as_told = f"{endpoint},tokenized_requests=False"
    assert evaluate("endings", "local-completions", as_told) == ["Hello"] * 6


def test_guidellm_on_its_defaults_is_told_of_ignore_eos(one_line, tmp_path, refusals):
    totals = guidellm(one_line, tmp_path, 1)["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"]) == (0, 1)
    assert "add 'ignore_eos' to its capabilities" in refusals[-1]


# Against models


def test_lm_eval_scores_as_with_its_own_backend(small_server, evaluate):
    endpoint = f"model={SMALL},base_url={small_server.url}/v1/completions,max_retries=1"
    scores, greedy = zip(*evaluate("facts", "local-completions", endpoint))
    own_scores, own_greedy = zip(*evaluate("facts", "hf", f"pretrained={SMALL},dtype=float32"))
    assert len(scores) == 18
    assert scores == pytest.approx(own_scores, abs=1e-3)
    assert greedy == own_greedy
    assert set(greedy) == {True, False}


def test_guidellm_finishes_without_errors(chat_server, tmp_path):
    benchmark = guidellm(chat_server, tmp_path, 8)
    totals = {"successful": 8, "errored": 0, "incomplete": 0, "total": 8}
    assert benchmark["metrics"]["request_totals"] == totals
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] == [8] * 8


@pytest.fixture(scope="module")
def ngram():
    with over_http(NgramEngine()) as http:
        yield http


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
