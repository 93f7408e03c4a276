"""Every request passes here: nothing but the login form and /health is served without the token."""

import re
import secrets
from contextlib import suppress
from urllib.parse import parse_qsl, quote, urlencode

from cachetools import TTLCache
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pgveil.console import html

_SESSION_SECONDS = 12 * 3600
_LONGEST_FORM = 65536
_OWN_ADDRESS = re.compile(r"/(?:[a-z][a-z0-9/.]*)?(?:\?[!-~]*)?")  # And so on no other host.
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
            form = await _posted(request)
            return self._log_in(request, form.get("token", ""), form.get("next", ""))
        if path == "/" and "token" in request.query_params:
            return self._log_in(request, request.query_params["token"], _asked_for(request))
        scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
        given = (
            credentials if scheme.lower() in ("bearer", "token") else request.query_params.get("token", "")
        )
        if self._is_token(given) or session in self._sessions or path == "/health":
            return self._pages
        return _form(_asked_for(request), failed=False)

    def _is_token(self, given: str) -> bool:
        return secrets.compare_digest(given.strip().encode(errors="replace"), self._token)

    def _log_in(self, request: Request, token: str, asked_for: str) -> Response:
        """The redirect takes the token out of the address bar."""
        if not self._is_token(token):
            return _form(asked_for, failed=True)
        self._sessions[session := secrets.token_urlsafe()] = True
        response = RedirectResponse(asked_for if _OWN_ADDRESS.fullmatch(asked_for) else "/", 303)
        response.set_cookie(self._cookie, session, httponly=True, secure=request.scope["scheme"] == "https")
        return response


def _asked_for(request: Request) -> str:
    query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
    return f"{quote(request.scope['path'])}?{query}".removesuffix("?")


async def _posted(request: Request) -> dict[str, str]:
    body = b""
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            if len(body := body + chunk) > _LONGEST_FORM:
                return {}
    return dict(parse_qsl(body.decode(errors="replace")))


def _form(asked_for: str, *, failed: bool) -> Response:
    page = html.render("login", asked_for=asked_for, failed=failed)
    return HTMLResponse(page, 401, {"WWW-Authenticate": "Bearer"})
