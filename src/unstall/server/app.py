"""The routes."""

import time
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from unstall.core import checks
from unstall.model import Model, runtime_of
from unstall.protocols import embeddings, messages, tokens
from unstall.protocols.errors import HttpError
from unstall.protocols.paths import GENERATING
from unstall.server.errors import error_response
from unstall.server.guard import Guard, check_key, check_origins
from unstall.server.routes import Embed, Generate, Inquire, Post
from unstall.server.service import Service

MAX_QUEUE = 1024


def create_app(
    model: Any,
    *,
    api_key: str | None = None,
    name: str | None = None,
    max_queue: int | None = None,
    allow_origin: str | Sequence[str] | None = None,
    split_reasoning: bool = False,
) -> FastAPI:
    """An ASGI app with OpenAI's and Anthropic's APIs. It shares the model with other callers, and never closes it.

    Args:
        model: from `unstall.load` or `unstall.hf`.
        api_key: what every route but /health asks for, as a bearer token or in x-api-key.
        name: the model's name in replies. By default, what it was loaded from.
        max_queue: how many completions may be in progress before requests get a 429. By default 1,024.
        allow_origin: the origins of web pages that may call it, such as "http://localhost:3000", or "*" for all.
        split_reasoning: give every chat completion's reasoning as `reasoning_content`, and not in its text.
    """
    model = getattr(model, "unstall_model", model)
    if not isinstance(model, Model):
        raise checks.refuse("model", model, "a model from unstall.load or unstall.hf")
    max_queue = MAX_QUEUE if max_queue is None else checks.whole_number("max_queue", max_queue, 1)
    service = Service(
        model,
        str(name or runtime_of(model).checkpoint.name),
        max_queue,
        checks.flag("split_reasoning", split_reasoning),
    )
    listing = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "unstall",
        "max_model_len": model.context,
    }

    async def list_models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [listing]})

    async def show_model(request: Request) -> Response:
        if request.path_params["name"] != service.name:
            raise HttpError(404, f"The only model here is {service.name!r}.", "model", "model_not_found")
        return JSONResponse(listing)

    async def health(request: Request) -> Response:
        service.check_open()
        return JSONResponse({"status": "ok"})

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    posts: list[Post] = [
        *(Generate(service, path, kind) for path, kind in GENERATING.items()),
        Embed(service, embeddings.PATH),
        Inquire(service, "/v1/messages/count_tokens", messages.CountBody),
        Inquire(service, "/tokenize", tokens.TokenizeBody),
        Inquire(service, "/detokenize", tokens.DetokenizeBody),
    ]

    async def no_such_route(request: Request, error: HTTPException) -> Response:
        routes = f"POST {', '.join(post.path for post in posts)}, and GET /v1/models, /health and /metrics"
        response = await _refuse(request, HttpError(error.status_code, f"{error.detail}. This server has {routes}."))
        response.headers.update(error.headers or {})
        return response

    app = FastAPI(
        routes=[
            *(Route(post.path, post, methods=["POST"]) for post in posts),
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", show_model),
            Route("/health", health),
            Route("/metrics", metrics),
        ],
        exception_handlers={HttpError: _refuse, HTTPException: no_such_route},
        openapi_url=None,
    )
    app.state.service = service
    if key := check_key(api_key):
        app.add_middleware(Guard, key=key)
    if origins := check_origins(allow_origin):  # outside the guard, as a browser asks first, without the key
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return app


async def _refuse(request: Request, error: HttpError) -> Response:
    return error_response(error, request.scope["path"])
