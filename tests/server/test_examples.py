import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from werkzeug.serving import make_server

import unstall
from examples import fastapi_app, flask_app
from tests.server.harness import CHAT, HELLO, Served, serving
from unstall.server import create_app

pytestmark = pytest.mark.timeout(120)
SUBJECTS = ["tea", "a llama", "a hill", "the saw"]


@pytest.fixture
def stories(folder, monkeypatch):
    monkeypatch.setenv("MODEL", str(folder))
    with unstall.load(folder, quantize="int4") as model:
        chats = [[{"role": "user", "content": f"Tell a story about {subject}."}] for subject in SUBJECTS]
        return [(200, completion.text) for completion in model.generate_batch(chats, max_new_tokens=200)]


def ask_for_stories(server):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda subject: server.ask("/story", {"text": subject}), SUBJECTS))


def test_the_fastapi_app(stories):
    with serving(fastapi_app.app) as server:
        assert ask_for_stories(server) == stories
        assert server.ask("/mood", {"text": "tea"})[1]["mood"] in ("happy", "sad", "angry")
        assert server.ask("/story", {"text": "x" * 999})[0] == 400
        assert server.ask("/openai" + CHAT, {"messages": HELLO, "max_tokens": 1})[0] == 200


def test_the_flask_app(stories):
    flask = make_server("127.0.0.1", 0, flask_app.create_app(), threaded=True)
    threading.Thread(target=flask.serve_forever, args=(0.01,)).start()
    try:
        server = Served(flask.port)
        assert ask_for_stories(server) == stories
        assert server.ask("/answer", {"text": "Tell a story about tea."})[1]["text"] == stories[0][1]
        assert server.ask("/story", {"text": "x" * 999})[0] == server.ask("/answer", {})[0] == 400
    finally:
        flask.shutdown()


def test_the_app_takes_a_drop_in_model(folder):
    from unstall.hf import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    with serving(create_app(model)) as server:
        (choice,) = server.ask(CHAT, {"messages": HELLO, "max_tokens": 8})[1]["choices"]
    assert choice["message"]["content"] == model.unstall_model.generate(HELLO, max_new_tokens=8).text
