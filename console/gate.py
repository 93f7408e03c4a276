"""Every request passes here: nothing but the login form and /health is served without the token."""

import secrets
from contextlib import suppress
from urllib.parse import parse_qs

from cachetools import TTLCache
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pgveil.console import html

_SESSION_SECONDS = 12 * 3600
_LONGEST_FORM = 4096
_HEADERS = {
    "Content-Security-Policy": f"{html.CONTENT_SECURITY_POLICY}; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Gate:
    def __init__(self, pages: ASGIApp, token: str, port: int) -> None:
        self._pages, self._token = pages, token.encode()
        # A browser sends a host's cookies to all its ports. So the name tells consoles apart, and the value
        # is not the token.
        self._cookie = f"pgveil-{port}"
        self._sessions: TTLCache[str, bool] = TTLCache(1000, _SESSION_SECONDS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        respond = await self._responder(Request(scope, receive))
        await respond(scope, receive, send_with_headers)

    async def _responder(self, request: Request) -> ASGIApp:
        session, path = request.cookies.get(self._cookie, ""), request.scope["path"]
        if request.method == "POST" and path == "/logout":
            self._sessions.pop(session, None)
            return RedirectResponse("/", 303)
        if request.method == "POST" and path == "/login":
            return self._log_in(request, await _posted_token(request))
        if path == "/" and "token" in request.query_params:
            return self._log_in(request, request.query_params["token"])
        scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
        given = (
            credentials if scheme.lower() in ("bearer", "token") else request.query_params.get("token", "")
        )
        if self._is_token(given) or session in self._sessions or path == "/health":
            return self._pages
        return _form(failed=False)

    def _is_token(self, given: str) -> bool:
        return secrets.compare_digest(given.strip().encode(errors="replace"), self._token)

    def _log_in(self, request: Request, token: str) -> Response:
        """The redirect takes the token out of the address bar."""
        if not self._is_token(token):
            return _form(failed=True)
        self._sessions[session := secrets.token_urlsafe()] = True
        response = RedirectResponse("/", 303)
        response.set_cookie(self._cookie, session, httponly=True, secure=request.scope["scheme"] == "https")
        return response


async def _posted_token(request: Request) -> str:
    body = b""
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            if len(body := body + chunk) > _LONGEST_FORM:
                return ""
    return parse_qs(body.decode(errors="replace")).get("token", [""])[0]


def _form(*, failed: bool) -> Response:
    return HTMLResponse(html.render("login", failed=failed), 401, {"WWW-Authenticate": "Bearer"})
