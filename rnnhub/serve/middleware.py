"""Protection against cross-origin requests and DNS rebinding. Any web page can send requests to loopback."""

import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"  # no script can parse a string as HTML
)
_SECURITY_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-cache"),  # a later server at this address may have other models
]


class OriginCheckMiddleware:
    """Checks of the Host and Origin headers. Starlette's TrustedHostMiddleware cannot allow every IP address."""

    def __init__(self, app: ASGIApp, hosts: Iterable[str]) -> None:
        self.app, self.hosts = app, {"localhost", *map(str.lower, hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        if scope["type"] == "lifespan" or not (violation := self._find_violation(Headers(scope=scope))):
            await self.app(scope, receive, send_with_headers)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await JSONResponse({"error": violation}, 403)(scope, receive, send_with_headers)

    def _find_violation(self, headers: Headers) -> str | None:
        host = headers.get("host", "")
        # DNS rebinding makes another site's host name same-origin with this server, but cannot use an IP address.
        if not self._is_allowed_host(host):
            return f"The host name {host!r:.80} is not allowed. Start the server with --allow-host NAME."
        is_cross_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        is_navigation = headers.get("sec-fetch-dest") == "document"
        is_cross_origin = headers.get("origin") not in (None, f"http://{host}", f"https://{host}")
        if is_cross_origin or (is_cross_site and not is_navigation):
            return "Cross-origin requests are not allowed."
        return None

    def _is_allowed_host(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self.hosts or ipaddress.ip_address(name) is not None
        except ValueError:
            return False
