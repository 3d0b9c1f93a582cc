import base64
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

import numpy as np
import pytest

import unstall
from tests.server.harness import CHAT, HELLO, before_each_step, is_idle, loop_of, serving, wait_until
from tests.support.embeddings import write_headless
from unstall.server import create_app

PATH = "/v1/embeddings"
TEXTS = ["the llama ran", "a vicuna", "the llama ran"]


def vectors_in(reply):
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data], np.float32)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 8, "user": "me"}])
def test_the_openai_package_gets_the_librarys_bits(client, model, options):
    expected, ids = model.embed(TEXTS, dimensions=options.get("dimensions")), list(map(model.tokenize, TEXTS))
    for given, count in ((TEXTS, 3), (ids, 3), (TEXTS[0], 1), (ids[0], 1)):
        reply = client.embeddings.create(model="any", input=given, **options)
        assert np.array_equal(vectors_in(reply), expected[:count])
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids[:count]))
        assert (reply.object, reply.model, reply.data[0].object) == ("list", "org/tiny", "embedding")


def test_base64_and_the_librarys_options(server, model):
    options = {"pooling": "mean", "normalize": False, "prompt": "find ", "truncate": True}
    counted, texts = server.metric("prompt_tokens_total"), ["llama " * 2000]
    status, reply = server.ask(PATH, {"input": texts, "encoding_format": "base64", **options})
    assert status == 200
    assert base64.b64decode(reply["data"][0]["embedding"]) == model.embed(texts, **options).astype("<f4").tobytes()
    assert server.metric("prompt_tokens_total") - counted == model.context


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({}, "input", "a string, a list of token ids, or a list of either"),
        ({"input": []}, "input", "is empty"),
        ({"input": ["a", ""]}, "input", "At index 1: The text is empty"),
        ({"input": "llama " * 5000}, "input", "set truncate"),
        ({"input": ["a"] * 2049}, "input", "the limit is 2,048"),
        ({"input": [[90000]]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [[5, 6]], "model": "text-embedding-ada-002"}, "input", "check_embedding_ctx_length=False"),
        ({"input": "a", "dimensions": 0}, "dimensions", "from 1 to 64"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "'float' or 'base64'"),
        ({"input": "a", "prompt_name": "query"}, "prompt_name", "names no prompts"),
        ({"input": ["a"] * 2000, "prompt": " " * 5000}, "prompt", "a copy for each text"),
        ({"input": "a", "dimension": 8}, "dimension", "Did you mean 'dimensions'"),
    ],
)
def test_refusals_name_the_field(server, body, param, words):
    status, reply = server.ask(PATH, body)
    assert (status, reply["error"]["param"]) == (400, param) and words in reply["error"]["message"]


def test_the_longest_list_runs_beside_chats_and_changes_neither(server, client, model):
    texts, chat = [[3 + index % 200, 3 + index // 200] for index in range(2048)], {"messages": HELLO, "max_tokens": 30}
    alone = server.ask(CHAT, chat)[1]["choices"]
    with ThreadPoolExecutor(1) as pool:
        embedding = pool.submit(client.embeddings.create, model="any", input=texts)
        while not embedding.done():
            assert server.ask(CHAT, chat)[1]["choices"] == alone
    assert np.array_equal(vectors_in(embedding.result()), model.embed(texts))


def test_a_client_that_leaves_frees_the_work(server, model):
    begun, has_left = Event(), Event()

    def hold(step):
        begun.set()
        has_left.wait(20)

    steps = loop_of(model).steps
    with before_each_step(model, hold):
        with closing(server.send(PATH, {"input": [[5] * 200] * 100, "pooling": "mean"})):
            assert begun.wait(20)
        wait_until(lambda: server.metric("completions_in_progress") == 0)
        has_left.set()
        wait_until(lambda: is_idle(model))
    assert loop_of(model).steps - steps <= 2


def test_a_model_with_no_head_is_served_for_embeddings_only(tmp_path):
    with unstall.load(write_headless(tmp_path), device="cpu", threads=1) as model, serving(create_app(model)) as server:
        assert server.ask(PATH, {"input": "a"})[1]["data"][0]["embedding"] == model.embed("a")[0].tolist()
        status, reply = server.ask(CHAT, {"messages": HELLO, "stream": True})
        assert status == 400 and "/v1/embeddings" in reply["error"]["message"]
