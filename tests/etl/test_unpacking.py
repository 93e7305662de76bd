"""A large compressed log is inflated once, and all tasks share the rest of its work. On each engine."""

import gzip
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctrmill
from ctrmill.etl.stages import parse, scan
from ctrmill.formats.logs.opening import lines as log_lines
from tests.support.prepare_rig import digests, lines, prepare, save

pytestmark = pytest.mark.usefixtures("engine")

BAD = 5, 6, 30_000, 59_999


def both_ways(folder, logs, monkeypatch, **flags):
    """The version with the logs unpacked, and how many pieces they made. It must equal the one read by one task."""
    parse_logs, readers = parse.parse_logs, []

    def watched(engine, reader, *rest):
        readers.append(reader)
        return parse_logs(engine, reader, *rest)

    monkeypatch.setattr(parse, "parse_logs", watched)
    monkeypatch.setattr(scan, "_PIECE_BYTES", (1 << 30, 1 << 30))
    whole = prepare(folder, logs, out=folder / "whole", **flags)
    monkeypatch.setattr(scan, "_PIECE_BYTES", (1000, 1000))
    shared = prepare(folder, logs, **flags)
    assert digests(shared.path) == digests(whole.path)
    assert not list(folder.glob("store/.scratch*"))
    return shared, [len(reader.pieces) for reader in readers]


@pytest.mark.slow
@pytest.mark.spark_too
def test_blocks_of_one_gzip_file_go_to_separate_tasks_and_give_the_same_bytes(tmp_path, monkeypatch):
    rows = [f'{row},{row % 2},{row % 7},"two\nlines {row % 5}",{"a" * 640}|{row % 3},1\n' for row in range(60_000)]
    for row in BAD:
        rows[row] = "too,\n" if row % 2 else '1,0,1,"never closed,a,1\n'
    text = "row,y,n,c,tags,w\n" + "".join(rows)
    assert 2 < len(text) / log_lines.BLOCK_BYTES < 3
    (tmp_path / "a.gz").write_bytes(gzip.compress(text.encode(), 1))
    small = save(tmp_path / "b.tsv", [*lines(3), "too\tfew\n"])
    version, pieces = both_ways(tmp_path, [tmp_path / "a.gz", small], monkeypatch, format="parquet")
    assert pieces == [2, 4]
    rejected = pq.read_table(Path(version.path, "rejected")).to_pydict()
    assert rejected["row"] == [*BAD, 3]
    assert rejected["line"] == [2 + 2 * row - before for before, row in enumerate(BAD)] + [4]


@pytest.mark.parametrize(
    ("recipe", "content"),
    [
        ("text", "".join(f"w{n % 97} x{n % 89}" + (" " if n % 1500 else "\n") for n in range(20_000))),
        ("sequences", "user,item,time\n" + "".join(f"u{n % 50},i{n * n % 91},{n or ''}\n" for n in range(5000))),
    ],
    ids=["text", "sequences"],
)
def test_other_recipes_and_codecs_are_unpacked_too(tmp_path, monkeypatch, recipe, content):
    with pa.output_stream(tmp_path / "log", "zstd") as stream:
        stream.write(content.encode())
    assert (tmp_path / "log").stat().st_size > 1000
    both_ways(tmp_path, tmp_path / "log", monkeypatch, recipe=recipe)


@pytest.mark.spark_too
def test_a_gzip_file_that_is_cut_short_is_named_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_PIECE_BYTES", (1000, 1000))
    (tmp_path / "log.gz").write_bytes(gzip.compress("".join(lines(1000) * 100).encode(), 1)[:-20])
    with pytest.raises(ctrmill.DataError, match=r"log\.gz is damaged or cut short"):
        prepare(tmp_path, tmp_path / "log.gz")
    assert not list(tmp_path.glob("store/*"))
