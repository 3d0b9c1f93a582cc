"""A model inside a threaded Flask app. Each request's thread calls it, and they all share its steps.

flask --app examples.flask_app run
curl localhost:5000/story -H 'Content-Type: application/json' -d '{"text": "a lighthouse"}'
"""

import os
from contextlib import closing

from flask import Flask, Response, abort, request

import unstall


def create_app() -> Flask:
    app = Flask(__name__)
    model = unstall.load(os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"), quantize="int4")

    def posted_text() -> str:
        match request.json:
            case {"text": str(text)}:
                return text
        abort(400, 'Send {"text": "..."}.')

    @app.errorhandler(unstall.UnstallError)
    def refuse(error):
        return {"error": str(error)}, 400 if isinstance(error, ValueError) else 500

    @app.post("/answer")
    def answer():
        completion = model.generate([{"role": "user", "content": posted_text()}], max_new_tokens=200)
        return {"text": completion.text, "cached_tokens": completion.timings.cached_tokens}

    @app.post("/story")
    def story():
        chunks = model.stream([{"role": "user", "content": f"Tell a story about {posted_text()}."}], max_new_tokens=200)

        def text():
            with closing(chunks):  # a client that leaves frees its work
                for chunk in chunks:
                    yield chunk.text

        return Response(text(), mimetype="text/plain")

    return app
