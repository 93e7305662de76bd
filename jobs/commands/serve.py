"""`ctrmill serve`."""

import os
from dataclasses import dataclass
from typing import Annotated

from ctrmill.formats.core.errors import UsageError, require_extra
from ctrmill.formats.core.storage import files
from ctrmill.jobs.flags import Flag, Lines, Location, Shown

LiveState = Annotated[
    Location | None,
    Flag("The folder of `enrich --state`, with new events in DIR.live; or a Redis that servers share.", "DIR|redis://"),
]
From = Annotated[Location | None, Flag("The folder or URI of `enrich --state`, if --state is not that.", "DIR")]
TokenFile = Annotated[Location | None, Flag("Callers must send this file's text as a bearer token.", "FILE")]


@dataclass(frozen=True)
class StoppedServer(Shown):
    url: str
    export: int  # the last
    requests: int

    def lines(self) -> Lines:
        yield f"Stopped serving at {self.url}, after {self.requests:,} requests."


def _token(path: Location) -> str:
    token = files.read_bytes(files.absolute(path)).strip()
    if not token or not all(32 < byte < 127 for byte in token):
        raise UsageError(f"{path} must hold one word in ASCII, such as `openssl rand -hex 32` prints.")
    return token.decode()


def serve(
    exports: Annotated[
        Location | None, Flag("The folder or URI of a click model's numbered exports. The newest is served.", "EXPORTS")
    ] = None,
    *,
    spec: Annotated[Location | None, Flag("The spec of `enrich`, whose columns the server then adds.", "FILE")] = None,
    state: LiveState = None,
    from_: From = None,
    retrieve: Annotated[
        Location | None, Flag("A retrieval model's exports, which answer /recommend.", "EXPORTS")
    ] = None,
    history: Annotated[str | None, Flag("The spec's history that /recommend reads, if several fit.", "NAME")] = None,
    host: Annotated[str, Flag("The address to listen on. Any but loopback needs --token-file.", "H")] = "127.0.0.1",
    port: Annotated[int, Flag("With 0, any free port.", "N")] = 8000,
    token_file: TokenFile = None,
) -> StoppedServer:
    """Serve the newest export over HTTP, with the features that `enrich` would give.

    It runs until SIGTERM or Ctrl-C, and takes up new exports, states and side tables as they appear.
    """
    require_extra(
        "serve", "`serve`", "uvicorn", "starlette", "orjson", "prometheus_client", "redis", "swagger_ui_bundle"
    )
    from ctrmill.jobs.server import app, running

    if not (exports or retrieve) or (history and not (retrieve and spec)):
        raise UsageError("Give a folder of exports, --retrieve, or both. --history needs --retrieve and --spec.")
    if (spec is None) != (state is None) or (from_ and not state):
        raise UsageError("--spec and --state go together, and --from needs both.")
    if not 0 <= port < 65536:
        raise UsageError(f"--port must be from 0 to 65535, not {port}.")
    if not (token_file or app.is_loopback(host)):
        raise UsageError(f"--host {host} lets other machines call, so it needs --token-file.")
    token = _token(token_file) if token_file else None
    exports, spec, start, retrieve = (
        files.absolute(each) if each else None for each in (exports, spec, from_, retrieve)
    )
    with running.bound(host, port) as listener:
        service = running.open_service(exports, spec, os.fspath(state) if state else None, start, retrieve, history)
        url = running.run(served := app.App(service, token), listener)
    return StoppedServer(url, service.followed[0].current.number, served.answered)
