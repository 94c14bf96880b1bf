"""Serves the console's static files. The console itself uses only the public API."""

import hashlib
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request, Response

STATIC = Path(__file__).with_name("static")
MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
    ".woff2": "font/woff2",
}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "font-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser then refuses to turn any string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Permissions-Policy": "camera=(), geolocation=(), microphone=()",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    # Checked at each load, so that an upgrade never leaves old modules among new ones.
    "Cache-Control": "no-cache",
}


def install(app: FastAPI) -> None:
    # A request only ever picks from this list, so no path of its own reaches the file system.
    files = {
        path.relative_to(STATIC).as_posix(): path
        for path in STATIC.rglob("*")
        if path.suffix in MEDIA_TYPES
    }
    page = files.pop("index.html")

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    def read_console(request: Request) -> Response:
        return _serve(request, page)

    @app.api_route("/console/{name:path}", methods=["GET", "HEAD"], include_in_schema=False)
    def read_console_file(request: Request, name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return _serve(request, files[name])


def _serve(request: Request, path: Path) -> Response:
    content = path.read_bytes()
    # Of the content, and not the file's date, so that all replicas agree.
    tag = f'"{hashlib.sha256(content).hexdigest()[:32]}"'
    headers = HEADERS | {"ETag": tag}
    if tag in request.headers.get("If-None-Match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, media_type=MEDIA_TYPES[path.suffix], headers=headers)
