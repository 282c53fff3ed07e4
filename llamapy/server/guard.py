"""Who may use the server. This is settled from the headers, before any of a body is read."""

import re
from dataclasses import dataclass
from hmac import compare_digest

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .refusals import Refusal


@dataclass(frozen=True)
class Access:
    key: str | None
    hosts: frozenset[str] | None  # None: any, since others reach this machine by names that we cannot know
    origins: frozenset[str]

    def check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        # A page can point its own domain at this machine, and the browser then takes us for that page's site.
        if self.hosts is not None and re.sub(r":\d*$", "", host) not in self.hosts:
            raise Refusal("this Host is not allowed; see --allow-host", status=403)
        own = self.hosts is not None and origin == f"http://{host}"
        if not (origin is None or own or origin in self.origins):
            raise Refusal("web pages may not use this server; see --allow-origin", status=403)

        # Neither a load balancer's probe nor a browser's preflight has the key.
        if self.key and scope["path"] != "/health" and scope["method"] != "OPTIONS":
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and compare_digest(given.strip().encode(), self.key.encode())):
                message = "the API key is wrong or missing; send `Authorization: Bearer KEY`"
                raise Refusal(message, status=401, code="invalid_api_key")


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._access.check(scope)
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)
        await self._app(scope, receive, send)
