"""Serving the review page for a folder of results, on the loopback address."""

import logging
import os
import secrets
import sys
import tempfile
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Any

from waitress.server import create_server

from lungdet.errors import LungdetError
from lungdet.review.desk import Desk
from lungdet.review.server import make_app
from lungdet.settings import Settings

log = logging.getLogger(__name__)

_WARM_UP_SECONDS = 4.0  # the first picture comes first


def run(settings: Settings) -> None:
    """Until Ctrl-C. Every change is saved as it is made, so it may be ended in any way."""
    if settings.review_dir is None:
        raise LungdetError("Name the folder of results: lungdet review FOLDER.")
    desk = Desk(settings)
    server, url = listen(desk, settings.port)
    tunnel = f"ssh -C -L {server.effective_port}:127.0.0.1:{server.effective_port} THIS_MACHINE"
    # Never to a log, as the address is the key to the scans.
    print(f"Review at {url}\nCtrl-C ends it. From another machine, first run: {tunnel}", flush=True)
    warm_up = threading.Timer(_WARM_UP_SECONDS, desk.warm_up)
    warm_up.daemon = True
    warm_up.start()
    with tempfile.TemporaryDirectory() as private, suppress(KeyboardInterrupt):
        if settings.open and _has_screen():
            # Other users can read a command line, so the browser gets a file that leads to the address.
            (page := Path(private, "review.html")).write_text(f'<meta http-equiv="refresh" content="0;url={url}">')
            threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()
        server.run()


def listen(desk: Desk, port: int) -> tuple[Any, str]:
    """A server that has its port and is ready to `run`, and its secret address."""
    token = secrets.token_urlsafe(24)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # slices queue up whenever the wheel is fast
    try:
        server: Any = create_server(make_app(desk, token), host="127.0.0.1", port=port, threads=6)
    except OSError as error:
        raise LungdetError(f"Port {port} cannot be used ({error.strerror}). Give another --port, or none.") from error
    return server, f"http://127.0.0.1:{server.effective_port}/{token}/"


def _has_screen() -> bool:
    """Without one, a text browser would take over the terminal."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
