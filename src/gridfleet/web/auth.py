"""What every request must pass before it reaches a route."""

import base64
import hashlib
import hmac
import re
from dataclasses import dataclass, field
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gridfleet.run.peer import is_own_user

MAX_BODY = 16_000_000

_DISCOVERY = "/.well-known/openid-configuration"
"""diracx-client fetches it before it has looked for a token. It tells nothing about the run."""
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[0-9a-z.-]+))(?::\d+)?")


@dataclass(frozen=True)
class Access:
    """Who may use a server: whoever has the token or, without one, only the server's own user."""

    on_loopback: bool = True
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not (self.on_loopback or self.token):
            raise ValueError("a server beyond loopback needs a token")


class AccessControl:
    """Middleware that checks the host, the origin, the caller and the size of the body."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        try:
            self._check_site(headers)
            if not self._access.token:
                _check_user(scope)
            elif scope["path"] != _DISCOVERY:
                _check_token(headers, self._access.token)
            unread = [{"type": "http.request", "body": await _read_body(scope, receive, send)}]
        except HTTPException as refusal:
            reply = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            await reply(scope, receive, send)
            return
        except ClientDisconnect:
            return

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    def _check_site(self, headers: Headers) -> None:
        """Refuses other sites' pages: by their Origin or, after DNS rebinding, by their Host."""
        host = headers.get("host", "").lower()
        if self._access.on_loopback and not _is_loopback(host):
            raise HTTPException(403, "foreign Host; call this server 127.0.0.1 or localhost")
        for origin in headers.getlist("origin"):
            if origin.lower() not in (f"http://{host}", f"https://{host}"):
                raise HTTPException(403, "foreign Origin; only this server's pages may call it")


def _check_user(scope: Scope) -> None:
    client, server = scope.get("client"), scope.get("server")
    if not (client and server and is_own_user(client, server)):
        raise HTTPException(
            403,
            "this server answers only the user who started it, who can let others in with a token",
        )


def _check_token(headers: Headers, token: str) -> None:
    offered = _offered_token(headers.get("authorization", ""))
    # Digests are of one length, so the time taken does not tell the token's.
    digests = (hashlib.sha256(each).digest() for each in (offered, token.encode()))
    if not hmac.compare_digest(*digests):
        raise HTTPException(
            401,
            "give this server's token, as a bearer token or as the password of any user",
            {"WWW-Authenticate": 'Basic realm="gridfleet"'},
        )


def _is_loopback(host: str) -> bool:
    """On any port, since a tunnel has its own."""
    if not (match := _HOST.fullmatch(host)):
        return False
    try:
        return match["name"] == "localhost" or ip_address(match["v6"] or match["name"]).is_loopback
    except ValueError:
        return False


def _offered_token(authorization: str) -> bytes:
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode()
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""


async def _read_body(scope: Scope, receive: Receive, send: Send) -> bytes:
    """Reads it before any route runs: Starlette's limit does not stop one that ignores its body."""
    body = b""

    async def read(scope: Scope, within_limit: Receive, _: Send) -> None:
        nonlocal body
        try:
            body = await Request(scope, within_limit).body()
        except HTTPException:
            limit = f"{MAX_BODY // 10**6} MB"
            raise HTTPException(413, f"the body is larger than the limit of {limit}") from None

    await RequestBodyLimitMiddleware(read, MAX_BODY)(scope, receive, send)
    return body
