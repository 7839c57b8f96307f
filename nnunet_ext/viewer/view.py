"""`nnunet-ext view`: serves the viewer to this machine alone, and only to whoever knows its address."""

import html
import os
import secrets
import socket
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Self

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from nnunet_ext.errors import UserError
from nnunet_ext.viewer.cohort import Cohort
from nnunet_ext.viewer.options import ViewOptions
from nnunet_ext.viewer.routes import routes

_HOST = "127.0.0.1"
_HEADERS = {
    # OpenSeadragon writes a style of its own, and decodes tiles from blobs in a worker.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' blob: data:; "
    "worker-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    # Patients' tissue should not stay behind in the browser's cache.
    "Cache-Control": "no-store",
}


def _application(cohort: Cohort, token: str) -> Starlette:
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        given = request.scope["path"][1:].partition("/")[0]
        if not secrets.compare_digest(given.encode(errors="replace"), token.encode()):
            return PlainTextResponse("Open the whole address that `nnunet-ext view` printed.", 403)
        response = await answer(request)
        response.headers.update(_HEADERS)
        return response

    page = Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return Starlette(
        routes=[Mount(f"/{token}", routes=[*routes(cohort), page])],
        middleware=[
            # Another site can point a name of its own at this machine, but cannot send ours as the host.
            Middleware(TrustedHostMiddleware, allowed_hosts=[_HOST, "localhost"]),
            Middleware(BaseHTTPMiddleware, dispatch=guard),
        ],
        # The page shows these texts.
        exception_handlers={
            UserError: lambda _, error: PlainTextResponse(str(error), 404),
            Exception: lambda _, error: PlainTextResponse(f"{type(error).__name__}: {error}", 500),
        },
    )


class Viewer:
    """Serves at `url`, from a thread of its own, until it is closed or the program ends."""

    def __init__(self, cohort: Cohort, port: int) -> None:
        try:
            listener = socket.create_server((_HOST, port))
        except OSError as error:
            raise UserError(f"--port {port} cannot be used: {error}. Give another, or leave it out.") from error
        token = secrets.token_urlsafe(24)
        self.url = f"http://{_HOST}:{listener.getsockname()[1]}/{token}/"
        settings = uvicorn.Config(
            _application(cohort, token),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
        )
        self._server = uvicorn.Server(settings)
        self._private = tempfile.TemporaryDirectory(prefix="nnunet-ext-view-")
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def open_in_browser(self) -> None:
        """Opens the page, if there is a screen."""
        if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys():
            return
        # Through a private file, since other users can read a browser's arguments.
        page = Path(self._private.name) / "open.html"
        page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={html.escape(self.url)}">')
        webbrowser.open(page.as_uri())

    def wait(self) -> None:
        """Blocks until the viewer is closed."""
        # In short spells, since Windows cannot interrupt an endless one.
        while self._thread.is_alive():
            self._thread.join(0.5)

    def close(self) -> None:
        """Stops serving."""
        self._server.should_exit = True
        self._thread.join()
        self._private.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def view(options: ViewOptions) -> Viewer:
    """Starts a viewer of the results in `folder`, and returns at once. It serves until it is closed."""
    viewer = Viewer(Cohort(options.folder, options.slides), options.port or 0)
    if options.browser:
        viewer.open_in_browser()
    return viewer
