"""Starts the server, and the threads that keep it current."""

import gc
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import uvicorn

from ctrmill.etl.enrich.live.journal import SCHEMES, FileJournal, RedisJournal
from ctrmill.etl.enrich.live.loading import StartFiles
from ctrmill.etl.enrich.live.store import LiveStore, now
from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError, explain
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.decoding import typed
from ctrmill.jobs.server.app import App
from ctrmill.jobs.server.service import Service
from ctrmill.train.inference.serving.model import ServedExport
from ctrmill.train.inference.serving.newest import NewestExport
from ctrmill.train.retrieval.serving import ServedRetriever

POLL_SECONDS = 1.0
LAST_SECONDS = 25  # for the requests in flight, after SIGTERM


def open_store(spec: str, state: str, start: str | None) -> LiveStore:
    """The journal of a folder lies beside it, so that nothing is ever written where `enrich` keeps its state."""
    if state.startswith(SCHEMES):
        return LiveStore(StartFiles(spec, start), RedisJournal(state))
    if files.is_uri(state):
        raise UsageError("--state must be a local folder or redis://. Give a state on an object store with --from.")
    return LiveStore(StartFiles(spec, start or files.absolute(state)), FileJournal(f"{files.absolute(state)}.live"))


def open_service(
    exports: str | None,
    spec: str | None,
    state: str | None,
    start: str | None,
    retrieve: str | None = None,
    history: str | None = None,
) -> Service:
    """Load the newest exports and the features, side by side. `start` is --from."""
    if start and spec and not StartFiles(spec, start).record:
        raise UsageError(f"--from {start} has no state. Give the folder that `enrich --state` has written.")
    with ThreadPoolExecutor(2) as pool:
        rankers = pool.submit(lambda: NewestExport(exports, ServedExport) if exports else None)
        retrievers = pool.submit(lambda: NewestExport(retrieve, ServedRetriever) if retrieve else None)
        store = open_store(spec, state, start) if spec and state else None
        service = Service(rankers.result(), store, retrievers.result(), history)
    if store:
        if service.retrievers:
            service.history_column(service.retrievers.current, store.features.rules)
        store.features.warm_up(now())
    return service


def match_inputs(service: Service) -> None:
    """Raise an error if the export has inputs that no feature gives, as it may after a new export or a new spec."""
    assert service.store
    rules = service.store.features.rules
    names = [column.name for column in rules.events.columns]
    for export in (each.current for each in service.followed):
        others = [own for own in export.inputs if not (rules.find(own) or typed.top_columns([own], names))]
        if others and rules.knows_columns:
            raise DataError(
                f"Neither the events nor the spec give {', '.join(others)}, which export {export.number} takes. "
                "Unless callers send that, it is missing."
            )


def bound(host: str, port: int) -> socket.socket:
    """Take the port before anything slow is done. Connections are refused until the server is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise UsageError(
            f"Port {port} of {host} cannot be used: {error.strerror}. Give another --port or --host."
        ) from None
    return listener


def _repeat(app: App, name: str, work: Callable[[], None], done: threading.Event) -> None:
    last = None
    while not done.wait(POLL_SECONDS):
        fault = None
        try:
            work()
        except Exception as error:  # whatever has gone wrong, what is loaded can still be served
            if (fault := explain(error) or repr(error)) != last:
                terminal.log.warning(f"The server goes on with what it has, as {name} has failed: {fault}")
        app.metrics.failing.labels(name).set(bool(last := fault))


@contextmanager
def kept_current(app: App) -> Iterator[None]:
    """During the block, take up new exports and states, and merge facts, each on a thread of its own."""
    done, tasks = threading.Event(), dict[str, Callable[[], None]]()
    for name, exports in (("loading an export", app.service.rankers), ("loading a retriever", app.service.retrievers)):
        tasks |= {name: exports.refresh} if exports else {}
    if store := app.service.store:
        tasks |= {"loading the state": store.refresh, "merging facts": store.compact}
        tasks |= {"matching inputs": partial(match_inputs, app.service)}
    threads = [threading.Thread(target=_repeat, args=(app, *task, done), daemon=True) for task in tasks.items()]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join(POLL_SECONDS)


def server_of(app: App) -> uvicorn.Server:
    settings: Any = {"access_log": False, "server_header": False, "proxy_headers": False, "timeout_keep_alive": 75}
    config = uvicorn.Config(
        app.asgi, log_level="error", lifespan="off", ws="none", timeout_graceful_shutdown=LAST_SECONDS, **settings
    )
    return uvicorn.Server(config)


def run(app: App, listener: socket.socket) -> str:
    """Serve until SIGTERM or Ctrl-C, and finish the requests in flight. Gives the server's address."""
    server, (host, port, *_) = server_of(app), listener.getsockname()
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(5e-5)  # a request gives up the interpreter in each of Arrow's calls, and must get it back
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, server.handle_exit) for number in numbers}  # uvicorn raises it again
    try:
        with kept_current(app):
            listener.listen()
            terminal.log.info(f"Serving export {app.service.followed[0].current.number} at {url}. See {url}/docs.")
            server.run([listener])
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return url
