"""`ctrmill serve` over real HTTP, against `enrich` and `predict`, with the real tritonclient."""

import http.client
import json
import re
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from openapi_schema_validator import OAS30Validator
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

import ctrmill
from ctrmill.etl.enrich.columns import ColumnSet, EventColumn
from ctrmill.etl.enrich.live.journal import START as FIRST
from ctrmill.etl.enrich.live.store import now
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.jobs.server import app, running
from ctrmill.jobs.server.service import Service
from ctrmill.train.inference.export.origin import Exports
from ctrmill.train.inference.serving import worker
from ctrmill.train.inference.serving.model import ServedExport
from ctrmill.train.inference.serving.newest import NewestExport
from ctrmill.train.retrieval.serving import ServedRetriever
from tests.support import baskets
from tests.support.events import START, written
from tests.support.processes import free_port, python
from tests.support.serving import Days, real_redis, same, wait_for

pytestmark = pytest.mark.slow

RECIPE = {
    "labels": ["click"],
    "min_count": 1,
    "numbers": [{"fields": ["place", "price", "views", "clicks", "rate", "heat", "idle"]}],
    "categories": [{"fields": ["user", "item", "shelf"]}],
    "times": [{"fields": ["time"], "format": "seconds", "parts": ["minute"]}],
    "vectors": [{"fields": ["taste"]}],
    # The shelves "top" and "low" hold the second list's separator, and so take the way through Examples.
    "lists": [{"fields": ["seen", "clicked"], "shares": "item"}, {"fields": ["hit_shelf"], "separator": "o"}],
}
RANK = {"context": {"user": "big", "time": START + 60}, "items": [{"item": "i1"}, {"item": "i2"}, {"item": "new"}]}

EAGER = "from ctrmill.jobs import cli; from ctrmill.jobs.server import running; running.POLL_SECONDS = 0.2; cli.main()"


class Client:
    def __init__(self, port):
        self.port = port

    def call(self, path, body=None, headers=None):
        """The status, and the answer's JSON or text."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        content = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, content, headers or {})
        with connection.getresponse() as answer:
            text = answer.read().decode()
        connection.close()
        return answer.status, json.loads(text) if answer.headers["Content-Type"] == "application/json" else text

    def __call__(self, path, body=None):
        status, answer = self.call(path, body)
        assert status == 200, answer
        return answer

    def metric(self, name, **labels):
        samples = (each for family in text_string_to_metric_families(self("/metrics")) for each in family.samples)
        return next((each.value for each in samples if (each.name, each.labels) == (name, labels)), 0)

    def begin(self, path, size):
        """Send a request's head, and wait until the server asks for its body."""
        connection = socket.create_connection(("127.0.0.1", self.port), 60)
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {size}\r\nExpect: 100-continue\r\n\r\n".encode()
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        return connection


@contextmanager
def serving(exports, days=None, state=None, token=None, **retrieval):
    """A server on a thread of this process. All share one export's process."""
    store = days and running.open_store(str(days.spec), state or str(days.state), str(days.state))
    served = app.App(Service(exports, store, **retrieval), token)
    with running.bound("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as pool:
        listener.listen()
        client, server = Client(listener.getsockname()[1]), running.server_of(served)
        client.app, done = served, pool.submit(server.run, [listener])
        try:
            yield client
        finally:
            server.should_exit = True
            done.result()


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    days = Days(tmp_path_factory.mktemp("serve"), rows=300)
    days.night(START + 30)
    days.logs = days.enriched()
    data = ctrmill.prepare(days.logs, recipe=RECIPE, out=days.folder / "store", split="1,0,0").path
    small = {"embedding_dim": 4, "hidden_units": [8], "learning_rate": 0.02, "tensorboard": False}
    days.run = ctrmill.fit(data, out=days.folder / "run", model="deepfm", set=small, max_steps=5).path
    ctrmill.export(days.run, out=days.folder / "exports")
    (weights,) = shutil.copytree(days.folder / "exports/1", days.folder / "exports/2").glob("variables/*.data-*")
    weights.write_bytes(bytes(weights.stat().st_size))  # so it is passed over
    return days


@pytest.fixture(scope="module")
def exports(days):
    return NewestExport(str(days.folder / "exports"), ServedExport)


@pytest.fixture(scope="module")
def retrieval(tmp_path_factory):
    """A run of covisit, and a folder with its export. Its workers start at once, as they need no TensorFlow."""
    folder = tmp_path_factory.mktemp("retrieval")
    rows = [row for row in baskets.draw(100) if int(row["item"][1:]) < baskets.EACH]
    run = ctrmill.run(pa.Table.from_pylist(rows), model="covisit", split="1,0,0", out=folder).fit.path
    ctrmill.export(run, out=folder / "exports")
    return run, folder / "exports"


@pytest.fixture(scope="module")
def server(exports, days):
    with serving(exports, days) as client:
        yield client


def predicted(run, logs, folder):
    table = pq.read_table(ctrmill.predict(run, logs, out=folder / "scores.parquet", keep=["id"]).path)
    return dict(zip(table["id"].to_pylist(), table["score"].to_pylist(), strict=True))


@pytest.mark.parametrize(("seed", "on_redis"), [(1, False), (2, True), (3, False)])
def test_a_day_replayed_over_http_has_the_features_of_enrich_and_the_scores_of_predict(
    tmp_path, days, exports, seed, on_redis
):
    own = Days(tmp_path, seed, 70, 30)
    own.night(START + 15)
    logs, count = own.enriched(), 0
    expected, scores = {row["id"]: row for row in written(logs)}, predicted(days.run, logs, own.folder)
    with ExitStack() as stack:
        state = stack.enter_context(real_redis(own.folder, free_port())) if on_redis else None
        servers = [stack.enter_context(serving(exports, own, state)) for _ in range(1 + on_redis)]
        for at, (rows, clicks) in enumerate(own.instants(START + 15)):
            shared = {name: value for name, value in (rows or [{}])[0].items() if all(r[name] == value for r in rows)}
            items = [{name: row[name] for name in row.keys() - shared.keys()} for row in rows]
            ranked = servers[at % len(servers)]("/rank", {"context": shared, "items": items, "features": True})["items"]
            assert [each["score"] for each in ranked] == sorted((each["score"] for each in ranked), reverse=True)
            for each in ranked:
                same(each["features"], expected[id := rows[each["index"]]["id"]])
                assert each["score"] == pytest.approx(scores[id], abs=1e-5)
                count += 1
            assert servers[0]("/events", {"rows": rows}) == {"accepted": len(rows), "repeated": 0, "too_late": 0}
            servers[-1]("/events", {"outcome": "click", "rows": clicks})
    assert count == len(own.between("events", START + 15, 2 * START)) and np.ptp(list(scores.values())) > 0.01


def tensors(columns, binary):
    found = []
    for name, (datatype, values) in columns.items():
        values = np.array(values, {"BYTES": object, "FP64": np.float64, "FP32": np.float32}[datatype])
        found.append(triton.InferInput(name, list(values.shape), datatype).set_data_from_numpy(values, binary))
    return found


@pytest.mark.parametrize("binary", [True, False])
def test_tritonclient_gets_the_scores_of_predict_from_a_bare_export(days, exports, tmp_path, binary):
    scores = predicted(days.run, days.logs, tmp_path)
    rows = [row for row in written(days.logs) if not row["hit_shelf"]]
    with serving(exports) as client, triton.InferenceServerClient(f"127.0.0.1:{client.port}") as real:
        assert real.is_server_live() and real.is_server_ready() and real.is_model_ready("clicks", "1")
        assert not real.is_model_ready("clicks", "2") and real.get_server_metadata()["name"] == "ctrmill"
        described, columns = real.get_model_metadata("clicks"), {}
        assert described["outputs"] == [{"name": "score", "datatype": "FP32", "shape": [-1]}]
        for name, datatype in ((each["name"], each["datatype"]) for each in described["inputs"]):
            spell = {
                "BYTES": lambda value: "|".join(value) if isinstance(value, list) else value or "",
                "FP64": lambda value: np.nan if value is None else float(value),
                "FP32": str.split,
            }[datatype]
            columns[name] = datatype, [spell(row[name]) for row in rows]
            if not binary and datatype == "FP64":  # JSON has no NaN
                columns[name] = "BYTES", [str(value) for value in columns[name][1]]
        result = real.infer("clicks", tensors(columns, binary), outputs=[triton.InferRequestedOutput("score")])
        np.testing.assert_allclose(result.as_numpy("score"), [scores[row["id"]] for row in rows], atol=1e-5)
        with pytest.raises(InferenceServerException, match="is missing"):
            real.infer("clicks", tensors(columns, binary)[1:])
        assert client.call("/events", {"rows": []})[0] == 400
        (ranked,) = client("/rank", {"items": [{name: rows[0][name] for name in columns}]})["items"]
        assert ranked["score"] == pytest.approx(scores[rows[0]["id"]], abs=1e-5)


def test_tritonclient_sends_only_what_it_knows_to_a_server_with_a_spec(server):
    columns = {"user": ("BYTES", ["big"]), "time": ("FP64", [START + 60]), "item": ("BYTES", ["i1", "i2", "new"])}
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as real:
        assert [each["name"] for each in real.get_model_metadata("m")["inputs"]] == [
            "time",
            "user",
            "item",
            "place",
            "taste",
        ]
        scores = real.infer("m", tensors(columns, True), request_id="7").as_numpy("score")
        best = server("/rank", RANK | {"top": 2})["items"]
        assert best == [{"index": at, "score": scores[at]} for at in np.argsort(-scores)[:2]]
        # A list is one text in a tensor, whether the spec makes it or the events have it.
        columns["seen"] = "BYTES", ["i1|i2"]
        made = real.infer("m", tensors(columns, True)).as_numpy("score")
        rules = server.app.service.store.features.rules
        logged = ColumnSet(
            "the events", [*rules.events.columns, EventColumn("seen", pa.list_(pa.string()), is_read=True)]
        )
        with mock.patch.object(rules.events, "columns", logged), mock.patch.object(rules, "_routes", {}):
            assert real.infer("m", tensors(columns, True)).as_numpy("score") == pytest.approx(made)
        assert made.tolist() != scores.tolist()


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/rank", b"{", 400, "not JSON"),
        ("/rank", {"context": {}}, 400, "'items'"),
        ("/rank", RANK | {"top": 0}, 400, "'top'"),
        ("/rank", RANK | {"best": 1}, 400, "'best'"),
        ("/rank", {"items": [{"usr": "a"}]}, 400, "'usr' is no column of the events. Did you mean 'user'?"),
        ("/rank", {"items": [{"views": 1}]}, 400, "'views' is made by the spec"),
        ("/rank", {"items": [{"place": "first"}]}, 400, "'place' must be a number"),
        ("/rank", {"items": [{"taste": "1 2 3"}]}, 400, "'taste' must be a vector of 2"),
        ("/rank", {"items": [{"user": ["a"]}]}, 400, "'user' must be a single value"),
        ("/rank", {"items": [{}] * 10_001}, 413, "'items'"),
        ("/rank", {"items": [{"user": ["a"] * 10_001}]}, 413, "'user'"),
        ("/rank", {"items": [{"user": "a" * 70_000}]}, 413, "'user'"),
        ("/rank", {"context": {"user": "a" * 60_000}, "items": [{}] * 2000}, 413, "shared values"),
        ("/rank", {"context": {"user": "a" * 60_000}, "items": [{"user": "b"}] + [{}] * 2000}, 413, "shared values"),
        ("/rank", {"items": [dict.fromkeys("abc", dict.fromkeys(range(90)))] + [{}] * 9000}, 413, "their fields"),
        ("/events", {"rows": [{"user": "a"}, {"time": "2999-01-01"}]}, 400, "'time' may be at most"),
        ("/events", {"rows": [{"user": "a"}, 3]}, 400, "'rows'"),
        ("/events", {"rows": [{"place": {"a": 1}}]}, 400, "'place'"),
        ("/events", {"outcome": "buy", "rows": []}, 400, "'outcome'"),
        ("/events", {"outcome": "click", "rows": [{"user": "a"}]}, 400, "'item'"),
        (
            "/v2/models/m/infer",
            {"inputs": [{"name": "item", "datatype": "BYTES", "shape": [2], "data": ["a"]}]},
            400,
            "'item'",
        ),
        ("/nowhere", None, 404, "Not Found"),
    ],
)
def test_a_bad_request_is_told_its_field_and_changes_nothing(server, path, body, status, words):
    before = (store := server.app.service.store).features, list(store.journal.after(FIRST))
    found, answer = server.call(path, body)
    assert (found, words in answer["error"]) == (status, True), answer
    assert store.features is before[0] and list(store.journal.after(FIRST)) == before[1]


_NAMES = st.sampled_from(["user", "item", "time", "place", "taste", "seen", "id", "", "user.id"])
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.just(START + 40),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_NAMES, inner, max_size=2),
    max_leaves=3,
)
_ROWS = st.lists(st.dictionaries(_NAMES, _VALUES, max_size=2), min_size=1, max_size=2)


def test_no_body_gets_a_500(exports, tmp_path):
    with serving(exports) as bare, serving(exports, Days(tmp_path)) as full:

        @settings(max_examples=80)
        @given(_ROWS, st.lists(st.integers(-1, 2), max_size=2))
        def check(rows, shape):
            inputs = [
                {"name": name, "datatype": "BYTES", "shape": shape, "data": [own]} for name, own in rows[0].items()
            ]
            found = [
                each.call("/rank", {"context": rows[0], "items": rows[-1:], "features": True}) for each in (bare, full)
            ]
            found += [full.call("/events", {"rows": rows, "outcome": outcome}) for outcome in (None, "click")]
            found.append(full.call("/v2/models/m/infer", {"inputs": inputs}))
            assert {status for status, _ in found} <= {200, 400}, found

        check()


def test_a_large_body_and_a_long_queue_are_refused_at_once(server):
    assert server.call("/rank", b"", {"Content-Length": str(app.MAX_BODY_BYTES + 1)})[0] == 413
    with mock.patch.object(app, "MAX_WAITING", 2), server.begin("/rank", 9), server.begin("/rank", 9):
        assert server.call("/rank", RANK)[0] == 429
        assert server("/events", {"rows": []}) and server("/v2/health/ready")
    assert server("/rank", RANK)
    began, done = threading.Event(), threading.Event()  # a request that is being scored must not keep others uncounted
    slow = mock.patch.object(Service, "rank", lambda *_: began.set() or done.wait(60))
    with mock.patch.object(app, "MAX_WAITING", 1), slow, ThreadPoolExecutor(1) as pool:
        first = pool.submit(server, "/rank", RANK)
        assert began.wait(60) and server.call("/rank", RANK)[0] == 429
        done.set()
    assert first.result()


def test_an_items_value_wins_over_the_contexts_unless_it_is_null(server):
    for context, items, wanted in [("a", [None], ["a"]), (None, ["b"], ["b"]), ("a", [None, "b"], ["a", "b"])]:
        body = {"context": {"user": context}, "items": [{"user": own} for own in items], "features": True}
        assert sorted(each["features"]["user"] for each in server("/rank", body)["items"]) == wanted


def test_the_token_guards_all_but_health_and_the_docs(server, exports, days, cli):
    with serving(exports, token="secret") as client:
        for path, body in (("/rank", {"items": []}), ("/metrics", None), ("/v2/models/m", None)):
            tries = {}, {"Authorization": "Bearer sécret"}, {"Authorization": "Bearer secret"}
            assert [client.call(path, body, headers)[0] for headers in tries] == [401, 401, 200]
        assert client("/v2/health/ready") and client("/docs")
    assert server.call("/events", {"rows": []}, {"Origin": "https://shop.example"})[0] == 403
    for flags, words in [
        (("--host", "0.0.0.0"), "needs --token-file"),
        (("--spec", days.spec), "go together"),
        (("--port", server.port), "cannot be used"),
        (("--port", 0), "holds no exports"),
        (("--port", 0, "--spec", days.spec, "--state", days.state, "--from", days.logs), "has no state"),
    ]:
        outcome = cli("serve", days.state, *flags)
        assert (outcome.code, words in outcome.err) == (2, True), outcome.err


def test_metrics_count_requests_and_unseen_values(server):
    asked = [("ctrmill_requests_total", {"route": "/rank", "status": "200"})]
    asked += [("ctrmill_request_seconds_count", {"route": "/rank"})]
    asked += [(f"ctrmill_{name}_total", {"field": "item"}) for name in ("values", "unseen_values")]
    before = [server.metric(name, **labels) for name, labels in asked]
    server("/rank", {"items": [*RANK["items"], {}]})
    after = [server.metric(name, **labels) for name, labels in asked]
    assert np.subtract(after, before).tolist() == [1, 1, 3, 1]
    assert server.metric("ctrmill_unseen_share", field="item") == after[3] / after[2]
    assert server.metric("ctrmill_export_age_seconds") > 0
    assert (server.metric("ctrmill_export"), server.metric("ctrmill_damaged_exports")) == (1, 1)
    with mock.patch.object(Service, "rank", side_effect=KeyError):
        assert server.call("/rank", RANK)[0] == 500
    assert server.metric("ctrmill_requests_total", route="/rank", status="500") == 1


def test_odd_values_that_the_caller_did_not_send_get_no_500(exports, server):
    export = exports.current

    def score(**values):
        columns = dict.fromkeys(export.inputs, pa.nulls(1)) | {name: pa.array(own) for name, own in values.items()}
        return export.score(columns, max(map(len, columns.values())), (), None)["score"].tolist()

    good, *bad, missing = score(taste=["0.5 2", "1 2 3", "1 x", None])
    assert bad == pytest.approx([missing] * 2) and good != missing
    assert score(seen=[["|" * 20_000]]) == pytest.approx(score(seen=[["new"]]))
    far = pa.array([2**31 - 1], pa.date32())
    values = dict.fromkeys(export.inputs, pa.nulls(1)) | {"time": far}
    with mock.patch.object(Service, "values", return_value=values):
        assert server("/rank", {"items": [{}]})["items"][0]["score"] == pytest.approx(missing)
        status, answer = server.call("/rank", {"items": [{}], "features": True})
    assert (status, answer["error"]) == (400, "'time' is a time outside the years 1 to 9999.")


def test_an_export_of_an_earlier_release_scores_alike(exports, tmp_path, caplog):
    shutil.copytree(exports.exports.at(1), tmp_path / "1", ignore=shutil.ignore_patterns("spellings.json"))
    loaded = []

    def ask(request):  # as a worker would, in this process
        if loaded:
            return loaded[0].answer(request)
        loaded.append(worker.LoadedExport(*request))
        return loaded[0].description()

    old = ServedExport(Exports(str(tmp_path)), 1, SimpleNamespace(ask=ask))
    given = dict.fromkeys(old.inputs, pa.nulls(1)) | {"item": pa.array(["i1", "new"]), "seen": pa.array([["i1", "i2"]])}
    scores = [each.score(given, 2, (), None)["score"] for each in (old, exports.current)]
    assert scores[0] == pytest.approx(scores[1]) and "is of an earlier release" in caplog.text


def test_with_no_state_a_misspelled_time_is_not_taken_as_now(exports, tmp_path):
    with serving(exports, Days(tmp_path)) as client:
        assert "Did you mean 'time'?" in client.call("/events", {"rows": [{"user": "a", "tme": START}]})[1]["error"]
        assert client("/events", {"rows": [{"user": "a", "request": "r1"}]})["accepted"] == 1


def test_an_input_that_no_feature_gives_is_reported(server):
    running.match_inputs(service := server.app.service)
    with mock.patch.dict(service.exports.current.inputs, age=("float64", 0)), pytest.raises(DataError, match="age"):
        running.match_inputs(service)


def test_the_openapi_page_needs_no_other_host_and_describes_the_routes(server):
    validate(described := server("/openapi.json"))
    links = re.findall(r'(?:href|src)="(.*?)"', server("/docs"))
    assert len(links) == 2 and all(server(f"/{link}") for link in links)
    routes = {route.path for route in server.app.asgi.routes if "{version}" not in route.path}
    assert routes - {"/docs", "/openapi.json"} == described["paths"].keys()
    for path, asks, gives in [
        ("/rank", "Candidates", "Ranking"),
        ("/events", "Events", "Taken"),
        ("/v2/models/m/infer", "Inputs", "Outputs"),
    ]:
        text = json.dumps(described["components"]["schemas"][asks]["example"])
        answer = server(path, text.replace("device", "id").replace("request", "id").encode())
        OAS30Validator(described | {"$ref": f"#/components/schemas/{gives}"}).validate(answer)


@contextmanager
def command(exports, days):
    words = "serve", "--retrieve", exports, "--history", "seen", "--spec", days.spec, "--state", days.state, "--port", 0
    with open(log := days.folder / "stderr", "w") as stream:
        process = psutil.Popen(python(EAGER, *words), stderr=stream, stdout=subprocess.PIPE)
    try:
        port = wait_for(lambda: re.findall(r"at http://127.0.0.1:(\d+)", log.read_text()) or process.poll() is not None)
        assert port is not True, log.read_text()
        yield process, Client(int(port[0]))
    finally:
        if process.poll() is None:
            process.kill()
        process.wait()


def test_swaps_fail_no_request_and_a_kill_loses_no_event(retrieval, tmp_path):
    own, folder = Days(tmp_path), shutil.copytree(retrieval[1], tmp_path / "exports")
    event, stop, answers = {"user": "u", "item": "i1"}, threading.Event(), []

    def load(client):
        while not stop.wait(0.1):
            client("/events", {"rows": [event | {"id": len(answers)}]})
            answers.append(client("/recommend", {"context": {"user": "u"}})["export"])

    for number in (2, 3):
        shutil.copytree(folder / "1", tmp_path / str(number))
    (tmp_path / "3/run.json").write_text("{")
    with command(folder, own) as (process, client), ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load, client)
        try:
            wait_for(lambda: answers or loading.done())
            (folder / "4").mkdir()
            for number in (3, 2):
                (tmp_path / str(number)).rename(folder / str(number))
            wait_for(lambda: 2 in answers or loading.done())
            assert client.metric("ctrmill_damaged_exports") == 2
            assert "exports/3 cannot be loaded, and is passed over" in (tmp_path / "stderr").read_text()
            ctrmill.rollback(folder)
            wait_for(lambda: 5 in answers or loading.done())
        finally:
            stop.set()
        loading.result()
        assert answers == sorted(answers) and set(answers) == {1, 2, 5}
        (child,) = wait_for(lambda: len(found := process.children()) == 1 and found)
        process.kill()
        wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    restarted = running.open_store(str(own.spec), str(own.state), None).features
    assert restarted.values({"user": pa.array(["u"])}, ["views"], now())["views"].to_pylist() == [len(answers)]


def test_a_new_saved_model_takes_over_while_requests_go_on(days, tmp_path):
    shutil.copytree(days.folder / "exports/1", tmp_path / "exports/1")
    followed = NewestExport(str(tmp_path / "exports"), ServedExport)
    with serving(followed, days) as client:
        first = client("/rank", RANK)
        shutil.copytree(tmp_path / "exports/1", tmp_path / "new").rename(tmp_path / "exports/2")
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(followed.refresh)
            wait_for(lambda: client("/rank", RANK)["items"] == first["items"] and loading.done())
        assert (first["export"], client("/rank", RANK)) == (1, first | {"export": 2})


def test_sigterm_drops_no_request(retrieval, tmp_path):
    body = json.dumps({"history": ["i1"], "top": 2}).encode()
    with (
        command(retrieval[1], Days(tmp_path)) as (process, client),
        client.begin("/recommend", len(body)) as connection,
    ):
        process.terminate()
        wait_for(lambda: all(each.status != psutil.CONN_LISTEN for each in process.net_connections()))
        connection.sendall(body)
        (answer := http.client.HTTPResponse(connection)).begin()
        assert len(json.load(answer)["items"]) == 2
        assert process.communicate()[0].startswith(b"Stopped serving") and process.returncode == 0


def test_an_export_that_is_replaced_under_its_own_number_is_taken_up(retrieval, tmp_path):
    folder = shutil.copytree(retrieval[1], tmp_path / "exports")
    followed = NewestExport(str(folder), ServedRetriever)
    first, rows = followed.current, [row | {"item": f"new-{row['item']}"} for row in baskets.draw(30)]
    (folder / "1/run.json").write_text("{")  # as while it is being copied
    followed.refresh()
    assert followed.current is first and [*followed.damaged] == [1]
    shutil.rmtree(folder / "1")
    ctrmill.export(
        ctrmill.run(pa.Table.from_pylist(rows), model="covisit", split="1,0,0", out=tmp_path).fit.path, out=folder
    )
    followed.refresh()
    second, (items, _) = followed.current, followed.current.recommend(pa.array(["new-i1"]), {}, 1, False)
    followed.refresh()
    assert (second.number, items[0][:4], followed.current, followed.damaged) == (1, "new-", second, {})


def test_recommend_reads_the_live_history_and_the_click_model_reranks(tmp_path, days, exports, retrieval):
    run, retrievers = retrieval[0], NewestExport(str(retrieval[1]), ServedRetriever)
    events = [{"user": "fresh", "item": item, "time": START + 40 + at} for at, item in enumerate(["i1", "i2"])]
    expected = ctrmill.recommend(run, pa.Table.from_pylist(events), top=4).select(["item", "score"]).to_pylist()
    context = {"user": "fresh", "time": START + 50}
    with serving(None, retrievers=retrievers) as client:
        assert client("/recommend", {"history": ["i1", "unknown", "i2"], "top": 4})["items"] == expected
        assert "keeps no histories" in client.call("/recommend", {"context": {"user": "fresh"}})[1]["error"]
        assert "no click model" in client.call("/rank", RANK)[1]["error"]
        assert client("/v2/health/ready") and client.metric("ctrmill_retriever") == 1
    with serving(None, days, str(tmp_path / "a"), retrievers=retrievers, history="seen") as client:
        assert client("/recommend", {"context": context, "top": 4})["items"] != expected
        client("/events", {"rows": events})
        assert client("/recommend", {"context": context, "top": 4})["items"] == expected
        with pytest.raises(UsageError, match=r"--history: seen, clicked, hit_item"):
            replace(client.app.service, history=None).history_column(
                retrievers.current, client.app.service.store.features.rules
            )
        with pytest.raises(UsageError, match="train with a recipe that uses those"):
            other = SimpleNamespace(user="visitor", item="sku")
            client.app.service.history_column(other, client.app.service.store.features.rules)
    with serving(exports, days, str(tmp_path / "b"), retrievers=retrievers, history="seen") as client:
        client("/events", {"rows": events})
        candidates = [{"item": each["item"]} for each in expected]
        ranked = client("/rank", {"context": context, "items": candidates, "top": 2})["items"]
        answer = client("/recommend", {"context": context, "top": 2, "candidates": 4})
        assert answer["items"] == [candidates[each["index"]] | {"score": each["score"]} for each in ranked]
        assert sorted(answer["missing"]) == ["place", "taste"]
