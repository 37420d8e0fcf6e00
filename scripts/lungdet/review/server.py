"""The routes of the review page, and what keeps everybody else out."""

import hmac
import re
from pathlib import Path
from typing import Any

import numpy as np
from flask import Blueprint, Flask, Response, abort, request
from werkzeug.exceptions import HTTPException

from lungdet.errors import LungdetError, describe
from lungdet.review.changes import RefusedError
from lungdet.review.desk import Desk

_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")  # any port, as a tunnel may have another
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_MOST_BYTES, _THICKEST_SLAB_MM = 100_000, 30.0


def make_app(desk: Desk, token: str) -> Flask:
    """Every address begins with `token`. A cookie would also be sent to every other server on this machine."""
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = _MOST_BYTES
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.register_blueprint(_routes(desk), url_prefix=f"/{token}")

    @app.before_request
    def admit() -> None:
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        has_token = hmac.compare_digest(request.path.split("/")[1].encode(), token.encode())
        if not (has_token and _LOOPBACK.fullmatch(host) and origin in (None, f"http://{host}")):
            abort(403, "Open the whole address that `lungdet review` printed. It changes with each start.")

    @app.after_request
    def protect(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(Exception)
    def explain(error: Exception) -> Response:
        if isinstance(error, HTTPException):
            status, message = error.code or 500, error.description
        elif isinstance(error, LungdetError):
            status, message = 409 if isinstance(error, RefusedError) else 503, str(error)
        else:  # its message may name a patient
            status, message = 500, f"Unexpected {describe(error).partition(':')[0]}. See the terminal."
        return Response(message, status, mimetype="text/plain")

    return app


def _routes(desk: Desk) -> Blueprint:
    routes = Blueprint("review", __name__)
    page = Path(__file__).with_name("page")
    files = {file.name: (file.read_bytes(), _TYPES[file.suffix]) for file in page.iterdir() if file.suffix in _TYPES}

    @routes.before_request
    def require_scan() -> None:
        if (request.view_args or {}).get("scan", -1) >= len(desk.run.scans):
            abort(404)

    @routes.get("/")
    @routes.get("/<name>")
    def file(name: str = "index.html") -> Response:
        content, kind = files.get(name) or abort(404)
        return Response(content, mimetype=kind)

    @routes.get("/scans/")
    def worklist() -> Any:
        return desk.worklist()

    @routes.get("/scans/<int:scan>")
    def findings(scan: int) -> Any:
        return desk.scan(scan)

    @routes.post("/scans/<int:scan>")
    def change(scan: int) -> Any:
        try:
            return desk.change(scan, request.get_json())
        except (KeyError, TypeError, ValueError, AttributeError, IndexError):
            abort(400, "The change is not understood. Reload the page.")

    @routes.get("/scans/<int:scan>/grid")
    def grid(scan: int) -> Any:
        return desk.stack(scan).describe()

    @routes.get("/scans/<int:scan>/outlines")
    def outlines(scan: int) -> Any:
        return desk.outlines(scan)

    @routes.get("/scans/<int:scan>/slices/<int(max=2):axis>/<int:index>")
    def pixels(scan: int, axis: int, index: int) -> Response:
        stack, slab_mm = desk.stack(scan), request.args.get("slab", 0.0, float)
        if index >= stack.shape[axis] or not 0 <= slab_mm <= _THICKEST_SLAB_MM:
            abort(404)
        return Response(stack.slice(axis, index, slab_mm).tobytes(), mimetype="application/octet-stream")

    @routes.get("/scans/<int:scan>/earlier")
    def earlier_place(scan: int) -> Any:
        earlier = desk.earlier(scan) or abort(404)
        point = np.array([[request.args.get(axis, 0.0, float) for axis in "xyz"]])
        return earlier.registration(np.nan_to_num(point))[0].tolist()

    return routes
