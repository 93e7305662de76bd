"""The routes, and what guards them: the token, and the limits on bodies and on waiting requests."""

import asyncio
import hmac
import ipaddress
import time
import tomllib
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import metadata, resources
from typing import Any
from urllib.parse import urlsplit

import orjson
import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from swagger_ui_bundle import swagger_ui_path

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import CtrmillError, DataError, StoredError, explain
from ctrmill.formats.logs.decoding.json_values import LimitError, limit
from ctrmill.jobs.server import protocol
from ctrmill.jobs.server.metrics import Metrics
from ctrmill.jobs.server.service import Service
from ctrmill.train.inference.serving.model import ServedExport

MAX_BODY_BYTES = 4 << 20
MAX_WAITING = 64  # requests to score, and as many to /events
BODY_SECONDS = 10

Endpoint = Callable[[Request], Awaitable[Response]]


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


def _json(content: object, status: int = 200, headers: Any = None) -> Response:
    return Response(orjson.dumps(content, str, orjson.OPT_APPEND_NEWLINE), status, headers, "application/json")


def _parsed(content: bytes) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError as error:
        raise DataError(f"The body is not JSON: {error}.") from None


def _number(request: Request, header: str, default: int) -> int:
    if (text := request.headers.get(header)) is not None and not (text.isascii() and text.isdigit() and len(text) < 20):
        raise DataError(f"The header {header} must be a whole number.")
    return int(text or default)


async def _body(request: Request) -> bytes:
    limit("The bytes of the body", _number(request, "Content-Length", 0), MAX_BODY_BYTES)
    if request.headers.get("Content-Encoding", "identity") != "identity":
        raise DataError("The body must have no Content-Encoding.")
    content = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                content += chunk
                limit("The bytes of the body", len(content), MAX_BODY_BYTES)
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The body must arrive whole within {BODY_SECONDS} s.") from None
    return bytes(content)


class _Queue:
    """Does the work of requests on other threads, and refuses a request if too many wait."""

    def __init__(self, threads: int, quick_bytes: int = 0) -> None:
        """A lone request below `quick_bytes` is answered at once, as waking another thread would add to its time.

        It must come on the same connection as the last. New connections are accepted one at a time, so each would
        look lone, while the others waited uncounted.
        """
        self._pool, self._waiting, self._quick_bytes = ThreadPoolExecutor(threads), 0, quick_bytes
        self._caller: object = None

    async def run(self, request: Request, work: Callable[[bytes], object]) -> Response:
        if self._waiting >= MAX_WAITING:
            raise HTTPException(429, f"{MAX_WAITING} requests are waiting, which is the limit.", {"Retry-After": "1"})
        self._waiting += 1
        try:
            content = await _body(request)
            await asyncio.sleep(0)  # so that the requests which came with it are counted
            before, self._caller = self._caller, request.client
            if self._waiting == 1 and before == self._caller and len(content) < self._quick_bytes:
                return _json(work(content))
            return await asyncio.get_running_loop().run_in_executor(self._pool, lambda: _json(work(content)))
        finally:
            self._waiting -= 1

    async def run_json(self, work: Callable[[Any], object], request: Request) -> Response:
        return await self.run(request, lambda content: work(_parsed(content)))


class App:
    """`asgi` is the application. With a `token`, all routes but health and the docs need it."""

    def __init__(self, service: Service, token: str | None) -> None:
        self.service, self.metrics, self._token = service, Metrics(service), token
        self._scoring, self.answered = _Queue(2, 1 << 16), 0
        page, text = (resources.files(__package__).joinpath(name).read_text() for name in ("docs.html", "openapi.toml"))
        (described := tomllib.loads(text))["info"]["version"] = metadata.version("ctrmill")
        routes = [
            self._route("POST", "/rank", partial(self._scoring.run_json, lambda body: service.rank(body))),
            self._route("POST", "/recommend", partial(self._scoring.run_json, service.recommend)),
            self._route("POST", "/events", partial(_Queue(1).run_json, self._events)),
            self._route("GET", "/metrics", self._metrics),
            self._route("GET", "/v2", partial(_fixed, _json(protocol.server_metadata()))),
            self._route("GET", "/v2/health/live", partial(_fixed, _json({"live": True})), is_open=True),
            self._route("GET", "/v2/health/ready", self._ready, is_open=True),
            self._route("GET", "/openapi.json", partial(_fixed, _json(described)), is_open=True),
            self._route("GET", "/docs", partial(_fixed, HTMLResponse(page)), is_open=True),
        ]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes.append(self._route("GET", model, self._model))
            routes.append(self._route("GET", f"{model}/ready", self._ready, is_open=True))
            routes.append(self._route("POST", f"{model}/infer", self._infer))
        assets = Mount("/docs", StaticFiles(directory=swagger_ui_path))
        self.asgi = Starlette(routes=[*routes, assets], exception_handlers={HTTPException: _refusal})

    def _route(self, method: str, path: str, endpoint: Endpoint, is_open: bool = False) -> Route:
        """Make a route that checks the caller unless it `is_open`, turns errors into JSON, and counts requests."""

        async def guarded(request: Request) -> Response:
            start = time.perf_counter()
            try:
                if not is_open:
                    self._check_caller(request)
                response = await endpoint(request)
            except (HTTPException, CtrmillError, OSError) as error:
                response = await _refusal(request, error)
            except Exception:  # a fault of ctrmill's own, which the metrics must show too
                terminal.log.error(f"{path} has failed.\n{traceback.format_exc()}")
                response = _json({"error": "The server has failed. Its log has the cause."}, 500)
            self.answered += 1
            self.metrics.requests.labels(path, response.status_code).inc()
            self.metrics.seconds.labels(path).observe(time.perf_counter() - start)
            return response

        return Route(path, guarded, methods=[method])

    def _check_caller(self, request: Request) -> None:
        if self._token:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            if not (hmac.compare_digest(given.encode("latin-1"), self._token.encode()) and scheme.lower() == "bearer"):
                raise HTTPException(
                    401, "Send the header `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"}
                )
        elif origin := request.headers.get("Origin"):  # or any site that the user visits could post to loopback
            with suppress(ValueError):
                if is_loopback(urlsplit(origin).hostname):
                    return
            raise HTTPException(403, "Pages of other sites may call only a server that has --token-file.")

    def _export(self, request: Request) -> ServedExport:
        export = self.service.exports.current
        if request.path_params.get("version", str(export.number)) != str(export.number):
            raise HTTPException(404, f"Only the version {export.number} is served.")
        return export

    def _events(self, body: Any) -> object:
        for result, rows in (counts := self.service.events(body)).items():
            self.metrics.events.labels(result).inc(rows)
        return counts

    async def _infer(self, request: Request) -> Response:
        def work(content: bytes) -> object:
            size, name = _number(request, "Inference-Header-Content-Length", len(content)), request.path_params["name"]
            body, binary = _parsed(content[:size]), memoryview(content)[size:]
            return protocol.infer(self.service, self._export(request), name, body, binary)

        return await self._scoring.run(request, work)

    async def _model(self, request: Request) -> Response:
        return _json(protocol.model_metadata(self.service, self._export(request), request.path_params["name"]))

    async def _ready(self, request: Request) -> Response:
        served = [self._export(request)] if request.path_params else [each.current for each in self.service.followed]
        ready = all(each.worker.is_alive for each in served)
        return _json({"ready": ready}, 200 if ready else 503)

    async def _metrics(self, _: Request) -> Response:
        text = await asyncio.to_thread(prometheus.generate_latest, self.metrics.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)


async def _fixed(response: Response, _: Request) -> Response:
    return response


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json({"error": error.detail}, error.status_code, error.headers)
    status = 413 if isinstance(error, LimitError) else 503 if isinstance(error, OSError | StoredError) else 400
    return _json({"error": explain(error)}, status)
