"""Every kind of log gives the same rows. What is not read is refused by name."""

import gzip
import io
import json
import struct
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ctrmill
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features.recipe import load_recipe
from ctrmill.formats.logs.decoding import json_lines
from ctrmill.formats.logs.finding import partitions
from ctrmill.formats.logs.finding.search import find
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.formats.logs.reading import pieces
from ctrmill.formats.logs.reading.raw_rows import read_raw
from ctrmill.formats.logs.source import open_columns
from tests.support import clicks
from tests.support.logs_rig import SMALL, read, recipe_of, save

RECIPE = load_recipe(clicks.RECIPE)
CLEAN = [
    row | {"site": row["site"] or "", "slot": str(row["slot"]), "tags": list(map(str, row["tags"])), "row": number}
    for number, row in enumerate(clicks.ROWS)
]


@pytest.fixture(scope="module")
def clean_draft(tmp_path_factory):
    return ctrmill.init(save(tmp_path_factory.mktemp("clean") / "log", clicks.text())).recipe


@pytest.mark.parametrize("kind", clicks.CONTAINERS)
def test_every_container_gives_the_clean_rows_and_draft_wherever_it_is_cut(kind, clean_draft, tmp_path):
    log = save(tmp_path / "log", clicks.CONTAINERS[kind]())
    whole, cut = read(log, RECIPE), read(log, RECIPE, 700)
    assert (whole.rows, cut.rows, cut.rejected, cut.digest) == (CLEAN, CLEAN, [], whole.digest)
    assert ctrmill.init(log).recipe == clean_draft


@pytest.mark.parametrize("kind", sorted(clicks.CONTAINERS.keys() - {"json"}))
def test_a_container_that_is_cut_short_is_refused(kind, tmp_path):
    with pytest.raises(DataError, match=r"cut short|cannot be read"):
        read(save(tmp_path / "log", clicks.CONTAINERS[kind]()[:-40]), RECIPE)


def tar(content):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("log.csv")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def hadoop(content):
    packed = pa.compress(content, "snappy", asbytes=True)
    return struct.pack(">II", len(content), len(packed)) + packed


def feather(sink):
    with pa.ipc.new_file(sink, clicks.TABLE.schema) as writer:
        writer.write(clicks.TABLE)


REFUSED = {
    "tar archive": gzip.compress(tar(clicks.text())),
    "Hadoop's block codecs": hadoop(clicks.text()),
    "zip archive of 2 files": clicks.zipped(a=clicks.text(), b=clicks.text()),
    "spreadsheet": clicks.zipped(**{"[Content_Types].xml": "", "xl/workbook.xml": ""}),
    "Feather": clicks.written(feather),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 3\n",
    "not one object a line": json.dumps(clicks.ROWS, indent=1),
    "JSON, but not one": json.dumps(clicks.TABLE.to_pydict()),
    "pandas's lines=True": json.dumps({name: dict(enumerate(each)) for name, each in clicks.TABLE.to_pydict().items()}),
    "Save it as JSON Lines": json.dumps({"columns": ["a", "b"], "data": [[0, 1], [1, 1]]}),
    "packed over 3 times": gzip.compress(gzip.compress(gzip.compress(gzip.compress(b"a")))),
    "LIBSVM": "0 4:1 8:1 10:18.0\n1 8:1 10:2.75\n" * 9,
    "LIBFFM": "0 0:4:1 2:10:18.0\n" * 9,
    "Vowpal Wabbit": "-1 |user a b |item c:0.5\n" * 9,
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_read_is_named_alike_by_init_and_prepare(name, cli, tmp_path):
    log = save(tmp_path / "log", REFUSED[name])
    drafted, prepared = cli("init", log), cli("prepare", log, "--out", tmp_path / "store")
    assert (drafted.code, prepared.code, name in drafted.err, drafted.err) == (3, 3, True, prepared.err)


@pytest.mark.parametrize("first", ["ORCID", "BZh9", "80", "x^"])
def test_a_header_that_starts_like_a_signature_is_text(first, tmp_path):
    assert read(save(tmp_path / "log", f"{first},y,n,c\nz,1,2,a\n"), SMALL).column("c") == ["a"]


def test_a_bad_json_line_spoils_no_other_and_types_may_change(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "STRETCH_ROWS", 3)
    odd = [
        b'{"y": true, "n": "2.5", "c": 7.0}',
        b'{"y": 1, "n": 1, "c": "cut',
        b'{"y": 1, "c": 18446744073709551615, "other": {"a": [1, {}]}}',
        b'{"y": 1} {"y": 0}',
        b"null",
        b'{"y": 0, "n": null, "c": ["a", "b"]}',
        b'{"y": 0, "n": NaN, "c": "caf\xe9"}',
        b'{"y": 0, "c": "\\ud800"}',
        b'{"y": 0, "c": ' + b"[" * 5000 + b"]" * 5000 + b"}",
        b'{"y": 0, "n": 1e3, "c": "2024-01-01"}',
    ]
    found = read(save(tmp_path / "log", b'{"y": 0, "n": 1, "c": 5}\n' * 300 + b"\n".join(odd)), SMALL)
    assert [(row["y"], row["n"], row["c"]) for row in found.rows[299:]] == [
        (0, 1, "5"),
        (1, 2.5, "7"),
        (1, None, "18446744073709551615"),
        (0, 1000, "2024-01-01"),
    ]
    assert [bad["line"] - 300 for bad in found.rejected] == [2, 4, 5, 6, 7, 8, 9]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner, max_size=2),
    max_leaves=3,
)


@given(rows=st.lists(st.dictionaries(st.sampled_from(list(clicks.ROWS[0])), VALUES), max_size=6))
def test_any_json_objects_are_each_kept_or_rejected(rows, tmp_path_factory):
    log = save(tmp_path_factory.getbasetemp() / "any.json", clicks.json_lines(clicks.ROWS + rows))
    found = read(log, RECIPE, decimal="point")
    assert found.rows[:300] == CLEAN
    assert len(found.rows) + len(found.rejected) == 300 + len(rows)


def test_members_of_objects_are_columns_and_a_rare_key_is_found(cli, tmp_path):
    rows = [{"click": n % 2, "user": {"age": n % 7 + 0.5, "geo": {"city": f"c{n % 3}"}}} for n in range(400)]
    rows[350]["coupon"] = "spring"
    log = save(tmp_path / "log", clicks.json_lines(rows))
    recipe = recipe_of(cli("init", log).out)
    assert recipe.schema.fields == ("user.age", "user.geo.city", "coupon")
    row = read(log, recipe).rows[350]
    assert row == {"click": 0, "user.age": 0.5, "user.geo.city": "c2", "coupon": "spring", "row": 350}
    with pytest.raises(DataError, match="no column 'coupons'"):
        read(log, recipe_of("categories = [{fields = ['coupons']}]"))


def test_records_may_differ_in_kinds_and_counts(tmp_path):
    tables = [{"y": [1] * 30, "n": [3] * 30, "c": [[b"a"]] * 30}, {"y": [0] * 3, "n": [2.5] * 3}]
    tables[1]["c"] = [[], [b"a", b"b"], [b"\xff"]]
    found = read(save(tmp_path / "log", b"".join(clicks.records("tfrecord", pa.table(each)) for each in tables)), SMALL)
    assert [(row["n"], row["c"]) for row in found.rows[29:]] == [(3, "a"), (2.5, "")]
    assert [bad["reason"][:24] for bad in found.rejected] == ["'c' holds several values", "'c' is not UTF-8"]


def test_bytes_that_are_not_utf8_in_parquet_reject_a_row_only_if_they_are_read(cli, tmp_path):
    bad = pa.array([b"a", b"caf\xe9"] * 10).view(pa.string())
    pq.write_table(pa.table({"y": [0, 1] * 10, "n": [1.5] * 20, "c": ["a"] * 20, "other": bad}), tmp_path / "log")
    assert len(read(tmp_path / "log", SMALL).rows) == 20
    assert cli("init", tmp_path / "log", "--json").json["fields"] == ["n", "c"]
    assert len(read(tmp_path / "log", recipe_of("categories = [{fields = ['other']}]")).rejected) == 10


def test_files_that_describe_logs_are_passed_over_and_a_stray_one_gets_a_pattern(tmp_path, caplog):
    for name in ("README.md", "schema.json", "LICENSE", "day_0.csv.md5"):
        save(tmp_path / name, "About these logs\n")
    for name, end in (("day_0.csv", b""), ("features.csv", b"\n")):
        save(tmp_path / name, clicks.text() + end)
    assert read(tmp_path, RECIPE).count == 600
    assert "LICENSE, README.md, day_0.csv.md5, schema.json" in caplog.text
    save(tmp_path / "job.log", "started\nended\n")
    with pytest.raises(DataError, match=r"such as '.*/\*\.csv'"):
        read(tmp_path, RECIPE)


FOLDERS = [
    "day=2024-01-09/hour=9/geo=FR",
    "day=2024-01-10/hour=10/geo=a%2Fb",
    "day=2024-01-11/hour=07/geo=__HIVE_DEFAULT_PARTITION__",
]


@pytest.mark.parametrize(
    ("condition", "chosen"),
    [
        ("day>=2024-01-10", [1, 2]),
        ("DAY = '2024-01-09' or hour == 7", [0, 2]),
        ("hour < 10", [0, 2]),
        ("geo != 'FR'", [1]),
        ("not geo in ('FR', \"US\")", [1]),
        ("geo is null or geo = 'a/b' and hour > 99", [2]),
        ("(geo is not null) AND day not between '2024-01-10' and '2024-02'", [0]),
    ],
)
def test_a_condition_chooses_partitions_as_sql_would(condition, chosen):
    paths = [f"/t/{folder}/part-0" for folder in FOLDERS]
    meets = partitions.Condition(condition).is_met
    assert [index for index, path in enumerate(paths) if meets(partitions.values(path), path)] == chosen


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("price > 3", "'price' is not a partition column"),
        ("hour = 9 or dy = 1", "Did you mean 'day'"),
        ("day > 20240101", "Spell it as the folders do"),
        ("day = '2024", "day = '2024\" is not a whole test"),
        ("hour = 9; drop", "'; drop' is not a whole test"),
        ("hour = 9 or 5", "'5' is not a whole test"),
        ("hour = 9 hour = 9", "not a whole condition"),
        ("", "not a whole condition"),
        ("(" * 9999, "not a whole condition"),
        ("hour = 3", "No partition"),
    ],
    ids=range(10),
)
def test_a_condition_that_cannot_work_is_refused(condition, cause, tmp_path):
    (tmp_path / FOLDERS[0]).mkdir(parents=True)
    save(tmp_path / FOLDERS[0] / "part-0", "")
    with pytest.raises(UsageError, match=cause):
        find([str(tmp_path)], condition)


def test_logs_are_read_raw_with_no_recipe(tmp_path):
    (tmp_path / "day=3").mkdir()
    save(tmp_path / "day=3" / "part-0", clicks.records("tfrecord"))
    (log,) = open_columns([str(tmp_path)], Reading(), needed=["Slot"])
    (rows,) = read_raw(pieces.Piece(log.only(["Slot", "tags", "day"])))
    assert pa.table(rows.columns).to_pylist()[1] == {
        "Slot": clicks.ROWS[1]["slot"],
        "tags": clicks.ROWS[1]["tags"],
        "day": "3",
    }
