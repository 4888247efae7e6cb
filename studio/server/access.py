"""Who may ask: the Host and Origin checks, the token, and the headers that confine a page."""

import base64
import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import quote, urlencode, urlsplit

from fastapi import Request
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..home import Home
from .failures import inner_path, refuse

# In the page itself, because the style sheets need the token too.
SIGN_IN_STYLE = """
body { margin: 0; font: 0.9375rem/1.5 system-ui, sans-serif; background: light-dark(#fcfcfc, #101315); }
main { max-width: 24rem; margin: 18vh auto 0; padding: 1rem; }
h1 { font-size: 1.375rem; font-weight: 600; }
form, label { display: grid; gap: 0.5rem; }
input, button { padding: 0.5rem; font: inherit; border: 1px solid #8b959f; border-radius: 6px; }
button { border: 0; color: light-dark(#ffffff, #04201d); background: light-dark(#08746a, #4fd0bd); }
[role=alert] { color: light-dark(#b82b2b, #ff9189); }
"""
_STYLE_HASH = base64.b64encode(hashlib.sha256(SIGN_IN_STYLE.encode()).digest()).decode()
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; object-src 'none'; "
    f"style-src 'self' 'sha256-{_STYLE_HASH}'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
SIGN_IN_PAGE = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>Sign in to Tuneloft</title>
<style>{SIGN_IN_STYLE}</style>
<main>
<h1>Sign in to Tuneloft</h1>
<p>Open the link that <code>tuneloft</code> printed when it started.
Or run <code>tuneloft token</code> on that machine and paste what it prints.</p>
<form><label>Access token <input name="token" type="password" required autofocus></label>
<button>Sign in</button></form>
</main>
</html>"""
WRONG_TOKEN = (
    '<p role="alert"><strong>That is not this studio\'s token.</strong> Copy all of it, and try again.</p>'
)
COOKIE_SECONDS = 400 * 24 * 3600
FOR_PROGRAMS = ("/api/", "/v1/")


class AccessControl:
    def __init__(self, app: ASGIApp, home: Home, host_names: Collection[str]) -> None:
        self._app = app
        self._token = home.access_token()
        self._chat_key = home.chat_key()
        self._host_names = {name.lower() for name in host_names}
        # Browsers share cookies between ports, so each home has a name of its own.
        self._cookie_name = "tuneloft_" + hashlib.sha256(bytes(home.root)).hexdigest()[:8]
        self._cookie = hmac.new(self._token.encode(), b"cookie", "sha256").hexdigest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)

        async def send_confined(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(SECURITY_HEADERS)
                # No proxy keeps an answer for others, and no browser keeps a script past an update.
                headers.setdefault("Cache-Control", "private, no-cache")
            await send(message)

        answer = self._intercept(Request(scope)) or self._app
        return await answer(scope, receive, send_confined)

    def _intercept(self, request: Request) -> Response | None:
        host, origin, path = (
            request.headers.get("host", ""),
            request.headers.get("origin"),
            inner_path(request),
        )
        if not self._is_our_host(host):
            advice = "To use this name, start it with --allow-host NAME."
            return PlainTextResponse(f"Tuneloft does not answer to the host name {host}. {advice}", 400)
        if origin is not None and not self._is_our_origin(origin, host):
            return refuse(request, 403, "This request came from another site. Open the studio itself.")
        if path == "/api/health":
            return None
        if request.method == "GET" and not path.startswith(FOR_PROGRAMS) and "token" in request.query_params:
            return self._sign_in(request)
        if self._is_signed_in(request):
            return None
        return self._ask_to_sign_in(request)

    def _is_our_host(self, host: str) -> bool:
        """A name could have been pointed at this machine by a stranger's site. An address cannot."""
        name = _host_name("//" + host)
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name == "localhost" or name in self._host_names
        return True

    def _is_our_origin(self, origin: str, host: str) -> bool:
        # A proxy may replace Host, and then only the names that were allowed tell.
        return origin.partition("://")[2].lower() == host.lower() or _host_name(origin) in self._host_names

    def _is_signed_in(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            may_chat = inner_path(request).startswith("/v1/") and _same(token.strip(), self._chat_key)
            return may_chat or _same(token.strip(), self._token)
        return _same(request.cookies.get(self._cookie_name, ""), self._cookie)

    def _sign_in(self, request: Request) -> Response:
        if not _same(request.query_params["token"].strip(), self._token):
            return self._ask_to_sign_in(request)
        rest = urlencode([item for item in request.query_params.multi_items() if item[0] != "token"])
        # One leading slash: two would name another site.
        clean = "/" + quote(request.scope["path"].lstrip("/")) + (f"?{rest}" if rest else "")
        response = RedirectResponse(clean, 303)
        response.set_cookie(
            self._cookie_name,
            self._cookie,
            max_age=COOKIE_SECONDS,
            path=request.scope.get("root_path") or "/",
            secure=request.scope["scheme"] == "https",
            httponly=True,
            samesite="lax",
        )
        return response

    def _ask_to_sign_in(self, request: Request) -> Response:
        if inner_path(request).startswith("/v1/"):
            response = refuse(
                request, 401, "The API key is missing or wrong. `tuneloft token --chat` prints it."
            )
        elif inner_path(request).startswith("/api/"):
            advice = "Send the header `Authorization: Bearer TOKEN`. `tuneloft token` prints the token."
            response = refuse(request, 401, f"The access token is missing or wrong. {advice}")
        else:
            problem = WRONG_TOKEN if "token" in request.query_params else ""
            response = HTMLResponse(SIGN_IN_PAGE.replace("<form>", f"{problem}<form>"), 401)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())
