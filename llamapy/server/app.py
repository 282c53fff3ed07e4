"""The routes."""

import asyncio
import time
from concurrent.futures import Executor
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..api import Model
from .bodies import MAX_BODY_BYTES, ChatBody, CompletionBody, DetokenizeBody, Fields, TokenizeBody
from .chat import ChatAnswer
from .completions import TextAnswer
from .delivery import Delivery, json_response
from .guard import Access, Guard
from .metrics import Counting, Metrics
from .pump import Pump
from .refusals import Refusal, Refusing


def create_app(
    model: Model, name: str, access: Access, pump: Pump, metrics: Metrics, workers: Executor
) -> FastAPI:
    # No pages, which would load scripts from elsewhere, and no telemetry, which could carry prompts.
    no_telemetry: Any = {"exclude": lambda _: True, "auto_configure": False}
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry=no_telemetry)
    app.add_exception_handler(HTTPException, lambda _, error: Refusal.of(error).response())
    app.add_middleware(Refusing)  # each wraps those before it
    app.add_middleware(Guard, access)
    app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(Counting, metrics)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "llamapy"}
    card["max_model_len"] = model.context

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return Delivery(TextAnswer(model, name, await _read(request, CompletionBody)), pump, workers)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return Delivery(ChatAnswer(model, name, await _read(request, ChatBody)), pump, workers)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{wanted:path}")
    async def describe_model(wanted: str) -> Response:
        if wanted != name:
            raise Refusal(f"this server's model is {name}", "model", 404, "model_not_found")
        return json_response(card)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await _read(request, TokenizeBody)
        bos = model.tokenizer.adds_bos and (body.content is None if body.bos is None else body.bos)
        work = workers.submit(model.tokenizer.encode, body.prompt or body.content or "", bos)
        tokens = await asyncio.wrap_future(work)
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": model.context})

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await _read(request, DetokenizeBody)
        text = await asyncio.wrap_future(workers.submit(model.tokenizer.decode, body.tokens))
        return json_response({"prompt": text, "content": text})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        model.engine.runner.check_weights()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


async def _read[Body: Fields](request: Request, kind: type[Body]) -> Body:
    """The framework's own limit would answer in plain text."""
    data, announced = bytearray(), int(request.headers.get("content-length", 0))
    try:
        if announced <= MAX_BODY_BYTES:
            async for part in request.stream():
                data += part
                if len(data) > MAX_BODY_BYTES:
                    break
    except ClientDisconnect:
        raise Refusal.client_left() from None
    if max(announced, len(data)) > MAX_BODY_BYTES:
        raise Refusal(f"the body may have at most {MAX_BODY_BYTES:,} bytes", status=413)
    return kind.parse(data)
