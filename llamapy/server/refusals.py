"""Errors, in the shape that OpenAI's clients read."""

import logging
import traceback
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import BadOption, Error, FileChanged, PromptTooLong

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class Refusal(Error):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None):
        super().__init__(message.encode(errors="replace").decode())
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: Exception) -> Refusal:
        match error:
            case Refusal():
                return error
            case BadOption():
                return cls(str(error), error.option)
            case PromptTooLong():
                return cls(str(error), code="context_length_exceeded")
            case FileChanged():
                return cls(str(error), status=503)
            case Error():
                return cls(str(error))
            case HTTPException():
                return cls(error.detail.lower(), status=error.status_code)
        # An exception's message could quote a prompt, so only its place is logged.
        kind, place = type(error).__name__, traceback.extract_tb(error.__traceback__)[-1]
        logging.getLogger("llamapy").error(f"a request failed: {kind} at {place.filename}:{place.lineno}")
        return cls(f"the server failed ({kind})", status=500)

    @classmethod
    def client_left(cls) -> Refusal:
        return cls("the client has left", status=499)  # the usual status for that in metrics

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


class Refusing:
    """Answers for whatever the routes raise. The framework would log its message, and the stack."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            await Refusal.of(error).response()(scope, receive, send)
