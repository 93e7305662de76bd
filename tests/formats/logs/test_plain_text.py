"""Plain text becomes rows of words, wherever its bytes are cut."""

import gzip
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features.recipe import load_recipe
from ctrmill.formats.logs.applying.blocks import read_blocks
from ctrmill.formats.logs.applying.inspection import open_logs
from ctrmill.formats.logs.opening import lines, plain_text
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.formats.logs.reading import pieces

RECIPE = load_recipe("text")


def blocks(path, piece_bytes=1 << 30, **reading):
    (log,) = open_logs([str(path)], RECIPE, Reading(**reading))
    cut = pieces.cut(log, piece_bytes)
    settled, _, _ = pieces.finalize(cut, [pieces.scan(piece) for piece in cut])
    return (block for piece in settled for block in read_blocks(piece, RECIPE))


def rows(*arguments, **reading):
    found = [(block.rows.tolist(), block.table["field:text"].to_pylist()) for block in blocks(*arguments, **reading)]
    numbers = [number for each, _ in found for number in each]
    assert numbers == list(range(len(numbers)))
    return [row for _, each in found for row in each]


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(["a", "é", '"b,', " ", " ", " ", "\t", "\n", "\r\n"]), max_size=60).map("".join),
    st.integers(1, 40),
    st.integers(1, 9),
)
def test_rows_are_the_lines_cut_by_count_whatever_the_pieces_and_chunks(tmp_path_factory, text, piece, chunk):
    path = tmp_path_factory.mktemp("plain_text") / "text"
    path.write_bytes(("\ufeff" + text).encode())
    split = [line.split() for line in text.split("\n")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain_text, "MAX_ITEMS", 3)
        patch.setattr(lines, "CHUNK_BYTES", chunk)
        assert rows(path, piece) == [words[at : at + 3] for words in split for at in range(0, len(words), 3)]


TEXT = 'text\n"naïve" he said,\tand left\n\nthe end'


@pytest.mark.parametrize(
    ("content", "reading"),
    [
        (TEXT.replace("\n", "\r\n").encode("utf-8-sig"), {}),
        (TEXT.replace("\n", "\r").encode(), {}),
        (gzip.compress(TEXT.encode(), mtime=0), {}),
        (TEXT.encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_text_has_no_header_quotes_or_columns_however_it_is_saved(tmp_path, content, reading):
    (tmp_path / "text").write_bytes(content)
    assert rows(tmp_path / "text", **reading) == [["text"], ['"naïve"', "he", "said,", "and", "left"], ["the", "end"]]


def test_text_in_another_encoding_is_refused_or_rejected_by_line(tmp_path):
    (tmp_path / "wide").write_bytes(TEXT.encode("utf-16"))
    with pytest.raises(DataError, match="--encoding"):
        rows(tmp_path / "wide")
    (tmp_path / "latin").write_bytes(b"w " * 2500 + b"\n\ncaf\xe9 noir\nend\n")
    assert [line for block in blocks(tmp_path / "latin") for line in block.rejected["line"].to_pylist()] == [3]


def test_one_huge_line_is_read_in_less_memory_than_it_takes(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "CHUNK_BYTES", 1 << 15)
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", 1 << 16)
    (tmp_path / "text8").write_bytes(b" anarchism originated as a term" * 300_000)
    tracemalloc.start()
    try:
        sizes = [(len(block), len(block.codes("text"))) for block in blocks(tmp_path / "text8", 2 << 20)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [*map(sum, zip(*sizes, strict=True))] == [1500, 1_500_000]
    assert peak < (tmp_path / "text8").stat().st_size / 2


def test_a_file_with_no_white_space_is_refused(tmp_path):
    (tmp_path / "blob").write_bytes(b"x" * (9 << 20))
    with pytest.raises(DataError, match="white space between its words"):
        rows(tmp_path / "blob")
