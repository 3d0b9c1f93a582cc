"""A model inside a FastAPI app of your own, with OpenAI's API mounted beside your routes.

uvicorn examples.fastapi_app:app
curl localhost:8000/story -H 'Content-Type: application/json' -d '{"text": "a lighthouse"}'
curl localhost:8000/openai/v1/models
"""

import json
import os
from contextlib import aclosing, asynccontextmanager

from fastapi import FastAPI
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel

import unstall
from unstall.server import create_app

MOOD = {
    "type": "object",
    "properties": {"mood": {"enum": ["happy", "sad", "angry"]}},
    "required": ["mood"],
    "additionalProperties": False,
}


class Text(BaseModel):
    text: str


@asynccontextmanager
async def lifespan(app: FastAPI):
    # This runs in each worker, after any fork.
    with unstall.load(os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"), quantize="int4") as model:
        app.state.model = model
        app.mount("/openai", create_app(model))
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(unstall.UnstallError)
async def refuse(request, error):
    return JSONResponse({"error": str(error)}, 400 if isinstance(error, ValueError) else 500)


@app.post("/mood")
async def mood(body: Text):
    chat = [{"role": "user", "content": f"Give the mood of this text as JSON: {body.text}"}]
    completion = await app.state.model.agenerate(chat, json_schema=MOOD)
    return json.loads(completion.text)


@app.post("/story")
async def story(body: Text):
    chat = [{"role": "user", "content": f"Tell a story about {body.text}."}]
    chunks = app.state.model.astream(chat, max_new_tokens=200)
    first = await anext(chunks)  # bad input is refused here, while the status can still say so

    async def text():
        async with aclosing(chunks):  # a client that leaves frees its work
            yield first.text
            async for chunk in chunks:
                yield chunk.text

    return StreamingResponse(text(), media_type="text/plain")
