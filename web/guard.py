"""The door that every request comes through: the token, the Host and Origin, and the size."""

from __future__ import annotations

import ipaddress
import secrets
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..api.datasets.uploads import LIMITS, MOST_BYTES

_UPLOADS = ("/new", "/dataset/add")
_FORM_BYTES = 8 * 2**20
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def host_names(host: str) -> list[str]:
    """What the app may be called when it listens on `host`. A page of another site has another name."""
    own = [] if is_loopback(host) else [name := socket.gethostname(), f"{name}.local"]
    return [each.lower() for each in ("localhost", host, *own)]


class Guard:
    def __init__(self, app: ASGIApp, token: str, cookie: str, names: Collection[str]) -> None:
        self._app, self._token, self._cookie, self._names = app, token, cookie, names
        self._is_private = all(map(is_loopback, names))

    def _is_token(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(errors="replace"), self._token.encode())

    def _is_own(self, host: str) -> bool:
        """Any port will do, for the sake of SSH tunnels."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or ipaddress.ip_address(name).is_loopback or not self._is_private
        except ValueError:
            return False

    def _refusal(self, request: Request, has_link: bool) -> tuple[str, int] | None:
        headers = request.headers
        if not self._is_own(host := headers.get("host", "")):
            return "Safelight does not answer to that name. Use its link, or give the name as --host.", 403
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not has_link
        if is_foreign or headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return "Safelight does not answer other sites. Open the link that `safelight ui` printed.", 403
        if not (has_link or self._is_token(request.cookies.get(self._cookie))):
            return "Open the link that `safelight ui` printed. It has a new one each time it starts.", 401
        if "transfer-encoding" in headers:
            return "A request has to state its length.", 411
        most = _FORM_BYTES + (MOST_BYTES if request.scope["path"] in _UPLOADS else 0)
        if int(headers.get("content-length", 0)) > most:
            return f"That is too large. For photos, the app takes {LIMITS}.", 413
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # the app has no sockets
            await send({"type": "websocket.close"})
            return
        request = Request(scope)
        has_link = self._is_token(request.query_params.get("token"))
        refusal = self._refusal(request, has_link)

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                if has_link and not refusal:
                    cookie = f"{self._cookie}={self._token}; Path=/; HttpOnly; SameSite=Strict"
                    headers.append("Set-Cookie", cookie)
            await send(message)

        await (PlainTextResponse(*refusal) if refusal else self._app)(scope, receive, with_headers)
