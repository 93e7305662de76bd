"""One verdict a line, wherever a log is cut and however its cells are typed."""

import csv
import datetime
import decimal
import gzip
import io
import math
import os
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features.recipe import load_recipe
from ctrmill.formats.logs.applying.blocks import read_blocks
from ctrmill.formats.logs.applying.inspection import open_logs
from ctrmill.formats.logs.finding.listing import find_logs
from ctrmill.formats.logs.opening import lines
from ctrmill.formats.logs.reading import pieces
from tests.support.logs_rig import SMALL, read, recipe_of, save

CRITEO = load_recipe("criteo")


def criteo_line(label="0", i1="1", c1="a", fields=40):
    return "\t".join([label, i1, *["2"] * 12, c1, *["b"] * 26][:fields]) + "\n"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("logs") / "log.csv"


def test_short_and_long_lines_are_rejected_and_a_quote_between_tabs_is_text(log):
    text = [criteo_line(fields=39), criteo_line(c1='"x'), criteo_line(fields=41), criteo_line(c1='"y"'), criteo_line()]
    found = read(save(log, "".join(text)), CRITEO)
    assert found.column("C1") == ['"x', '"y"', "a"]
    assert found.column("row") == [1, 3, 4]
    assert [(bad["file"], bad["line"], bad["row"], bad["reason"][:17], bad["text"]) for bad in found.rejected] == [
        (str(log), 1, 0, "39 fields, not 40", text[0][:-1]),
        (str(log), 3, 2, "41 fields, not 40", text[2][:-1]),
    ]
    assert found.count == 5


def test_a_bad_label_rejects_its_row_and_a_bad_number_does_not(log):
    text = [criteo_line(i1=cell) for cell in ("abc", "1.0", "", "99999999999")] + [criteo_line("2"), criteo_line("")]
    found = read(save(log, "".join(text)), CRITEO)
    assert found.column("I1") == [math.inf, 1, None, 99999999999]
    assert [(bad["line"], bad["reason"]) for bad in found.rejected] == [
        (line, "the label 'label' is not 0 or 1") for line in (5, 6)
    ]


def test_categories_that_look_like_numbers_stay_text(log):
    values = ["00000123", "123", "12e45678", "123.00", "NA", "null", "16777216", "16777217"]
    assert read(save(log, "".join(criteo_line(c1=value) for value in values)), CRITEO).column("C1") == values


def test_a_number_reads_the_same_whether_or_not_its_block_holds_a_bad_one(log):
    cells = ["+1", ".5", "5.", " 7 ", "-0", "1e-999", "1E3", "1e999", "inf", "-Infinity", "nan", "-NaN", "NA", "\\N"]
    cells += ["0.1", "1e39", "123456789012345678901234567890", "nan(1)"]
    text = "y,n,c\n" + "".join(f"0,{cell},a\n" for cell in cells) + "0,1,a\n" * 9
    clean = read(save(log, text), SMALL).column("n")
    assert clean[:14] == [1, 0.5, 5, 7, 0, 0, 1000, math.inf, math.inf, math.inf, None, None, None, None]
    assert read(save(log, text + "0,0x10,a\n"), SMALL).column("n") == [*clean, math.inf]


def test_a_row_needs_a_usable_weight(log):
    recipe = recipe_of("labels = ['y']\nweight = 'w'\n[[categories]]\nfields = ['c']")
    found = read(save(log, "y,w,c\n1,0.5,a\n0,,b\n0,-1,c\n3,x,d\n0,0,e\n"), recipe)
    assert [(row["c"], row["weight"]) for row in found.rows] == [("a", 0.5), ("e", 0)]
    assert [bad["reason"].split()[1] for bad in found.rejected] == ["weight", "weight", "label"]


def test_a_damaged_line_spoils_no_other(log):
    found = read(save(log, b'y,n,c\n0,1,"open\n1,2,"b"\n0,3,caf\xe9\n0,4,5" disk\n0,5,x\r1,6,y\n1,7,"cut'), SMALL)
    assert found.column("c") == ["b", '5" disk']
    assert [(bad["line"], bad["reason"][:9], bad["text"]) for bad in found.rejected] == [
        (2, "a quote i", '0,1,"open'),
        (4, "not UTF-8", "0,3,caf?"),
        (6, "a carriag", "0,5,x\r1,6,y"),
        (7, "a quote i", '1,7,"cut'),
    ]


def tiny_blocks():
    return mock.patch.multiple(lines, CHUNK_BYTES=16, BLOCK_BYTES=40)


@given(
    values=st.lists(st.tuples(*[st.text('a,"\né', max_size=6)] * 2), min_size=1, max_size=8),
    end=st.sampled_from(["\n", "\r\n"]),
    size=st.integers(3, 40),
)
def test_quoted_line_breaks_read_as_the_csv_module_wrote_them_at_any_cut(log, values, end, size):
    text = io.StringIO()
    csv.writer(text, lineterminator=end).writerows([("c", "y", "n", "other"), *((c, 1, 2, k) for c, k in values)])
    with tiny_blocks():
        found = read(save(log, text.getvalue()), SMALL, size)
    assert found.column("c") == [c.strip() for c, _ in values]
    assert (found.column("row"), found.rejected) == (list(range(len(values))), [])


@given(
    body=st.lists(st.sampled_from([b"0,1,", b"0,1,a\n", b'"', b"\n", b"\r", b",", b"a", b"\xff", b"\xef\xbb\xbf"])),
    size=st.integers(2, 30),
)
@example(body=[b"\r0,1,a\n0,1,0,1"], size=2)
def test_any_bytes_get_the_same_verdicts_and_digest_at_any_cut(log, body, size):
    save(log, b"y,n,c\n" + b"1,2,b\n" * 3 + b"".join(body[:24]))
    flags = {"separator": ",", "decimal": "point"}
    whole = read(log, SMALL, **flags)
    with tiny_blocks():
        chunked, cut = read(log, SMALL, **flags), read(log, SMALL, size, **flags)
    assert (cut.rows, cut.rejected, cut.digest) == (whole.rows, whole.rejected, chunked.digest)
    assert sorted(cut.column("row") + [bad["row"] for bad in cut.rejected]) == list(range(whole.count))


def test_the_digest_follows_the_content_and_not_the_packing(tmp_path):
    text = b"y,n,c\n" + b"1,2,b\n" * 9
    plain = read(save(tmp_path / "a", text), SMALL)
    packed = read(save(tmp_path / "b", gzip.compress(text[:20]) + gzip.compress(text[20:])), SMALL)
    assert (packed.rows, packed.digest) == (plain.rows, plain.digest)
    assert read(save(tmp_path / "a", text[:-2] + b"c\n"), SMALL).digest != plain.digest


def test_a_cut_gzip_file_is_refused(log):
    with pytest.raises(DataError, match="cut short"):
        read(save(log, gzip.compress(b"y,n,c\n" + b"1,2,b\n" * 9)[:-9]), SMALL)


def test_an_endless_line_is_refused(log, monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", 1000)
    with pytest.raises(DataError, match="has a line of over"):
        read(save(log, "y,n,c\n" + "0,1,a\n" * 500 + "x" * 2000), SMALL, 700)


def test_a_log_that_changes_after_its_scan_is_refused(log):
    cut = pieces.cut(open_logs([str(save(log, "y,n,c\n0,1,a\n"))], SMALL)[0])
    (piece,), _, _ = pieces.finalize(cut, [pieces.scan(cut[0])])
    save(log, "y,n,c\n0,1,a\n0,1,a\n")
    with pytest.raises(DataError, match="changed while"):
        list(read_blocks(piece, SMALL))


def test_typed_columns_read_as_their_text_does(tmp_path):
    recipe = recipe_of("""
        labels = ["y"]
        keys = ["big"]
        numbers = [{fields = ["single", "money", "flag"]}]
        categories = [{fields = ["big", "double", "day", "moment", "truth", "coded", "nothing"]}]
        lists = [{fields = ["items"], max_items = 2}]
    """)
    columns = {
        "y": [True, False, None],
        "single": pa.array([0.1, None, 1], pa.float32()),
        "money": [decimal.Decimal("3.50"), decimal.Decimal("-1.25"), None],
        "flag": [True, False, None],
        "big": [2**53 + 1, None, 0],
        "double": [1e15, math.nan, 2.5],
        "day": [datetime.date(2024, 2, 1), None, None],
        "moment": [datetime.datetime(2024, 2, 1, 9, 30), datetime.datetime(2024, 2, 1, 0, 0, 0, 500000), None],
        "truth": [True, None, False],
        "coded": pa.array([" é ", None, "b"]).dictionary_encode(),
        "nothing": pa.nulls(3),
        "items": [[1, 2, None, 3], None, []],
        "unread": [{"a": 1}] * 3,
    }
    pq.write_table(pa.table(columns), tmp_path / "typed", row_group_size=1)
    text = ",".join(columns) + "\ntrue,0.1,3.50,true,9007199254740993,1000000000000000,2024-02-01,2024-02-01 09:30:00,"
    text += "true,é,,1|2||3,\n0,,-1.25,false,,,,2024-02-01 00:00:00.5,,,,,\n,1,,,0,2.5,,,false,b,,,\n"
    typed, plain = read(tmp_path / "typed", recipe, 1), read(save(tmp_path / "text", text), recipe)
    assert typed.rows == plain.rows
    assert typed.column("items") == [["2", "3"], []]
    assert [(bad["line"], bad["row"]) for bad in typed.rejected] == [(3, 2)]
    assert typed.digest == read(tmp_path / "typed", recipe).digest
    with pytest.raises(DataError, match="'unread' holds struct"):
        read(tmp_path / "typed", recipe_of("categories = [{fields = ['unread', 'big']}]"))


def test_empty_logs_have_no_rows(tmp_path):
    save(tmp_path / "empty", "")
    save(tmp_path / "header", "y,n,c")
    save(tmp_path / "blank", "\n\n")
    with pq.ParquetWriter(tmp_path / "parquet", pa.schema(dict.fromkeys("ync", pa.string()))):
        pass
    found = read(tmp_path, SMALL, 2)
    assert (found.count, found.blocks) == (0, [])


def test_logs_are_found_in_natural_order_without_markers(tmp_path):
    for name in ("day_10", "day_2", "_SUCCESS", ".day_2.crc", "_logs/0", "hour=1_$folder$", "hour=1/part", "odd[1]"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        save(tmp_path / name, "")

    def names(*patterns):
        return [path.removeprefix(f"{tmp_path}/") for path in find_logs([f"{tmp_path}/{one}" for one in patterns])]

    assert names("") == names("*") == ["day_2", "day_10", "hour=1/part", "odd[1]"]
    assert names("odd[1]", "day_?", "**/part") == ["odd[1]", "day_2", "hour=1/part"]
    with pytest.raises(UsageError, match=r"week\* matches no file"):
        names("day_2", "week*")


def test_sparks_backslash_quotes_are_asked_about_and_then_read(log):
    written = {  # as Spark's CSV writer spells them
        'a "b", c': r'"a \"b\", c"',
        '27"': r'"27\""',
        r"x\y": r"x\y",
        r"x\\y": r"x\\y",
        r"x\y,z": r'"x\\y,z"',
        "e,\\": r'"e,\\"',
        r"q\"": r'"q\\\""',
        "l\nm\\n": '"l\nm\\\\n"',
        "": '""',
    }
    save(log, "y,n,c\n" + "".join(f"1,2,{cell}\n" for cell in written.values()))
    with pytest.raises(DataError, match=r"line 2: .* pass --quotes backslash"):
        read(log, SMALL)
    for size in (1 << 20, 13):
        assert read(log, SMALL, size, quotes="backslash").column("c") == list(written)


def test_a_packed_copy_has_the_digest_of_the_plain_log(tmp_path):
    content = b"1\t2\t" + b"a" * 996 + b"\n"
    packed = save(tmp_path / "day.gz", gzip.compress(content * 700) + gzip.compress(content * 2000))
    assert read(packed, SMALL).digest == read(save(tmp_path / "day", content * 2700), SMALL, 900_000).digest


def test_columns_are_not_guessed_below_a_long_run_of_blank_lines(log):
    with pytest.raises(DataError, match="blank lines"):
        read(save(log, "\n" * 500 + "c\tn\ty\n0\t2\t1\n"), SMALL)


def test_a_column_in_a_folders_name_is_read(tmp_path):
    (tmp_path / "y=1").mkdir()
    pq.write_table(pa.table({"n": [1], "c": ["a"]}), tmp_path / "y=1" / "part-0.parquet")
    assert read(tmp_path, SMALL).rows == [{"y": 1, "n": 1, "c": "a", "row": 0}]


def test_a_parquet_log_is_checked_against_its_own_checksums(tmp_path):
    path, table = tmp_path / "log.parquet", pa.table({"y": [1], "n": [2], "c": ["Paris"]})
    pq.write_table(table, path, compression="none", write_statistics=False, write_page_checksum=True)
    with pytest.raises(DataError, match="checksum"):
        read(save(path, path.read_bytes().replace(b"Paris", b"Parix")), SMALL)


@pytest.mark.parametrize("pad_rows", [False, True])
def test_hives_text_files_are_not_padded_in_place_of_their_partition_column(tmp_path, pad_rows):
    (tmp_path / "C=a").mkdir()
    save(tmp_path / "C=a" / "000000_0", "1\x012\n" * 20)
    assert read(tmp_path, SMALL, pad_rows=pad_rows).column("c") == ["a"] * 20


def test_a_link_that_leads_nowhere_is_not_passed_over(tmp_path):
    save(tmp_path / "day_1", "")
    (tmp_path / "day_2").symlink_to(tmp_path / "unmounted")
    for pattern in ("", "day_*", "day_2"):
        with pytest.raises(UsageError, match=r"day_2 is a link to .*unmounted"):
            find_logs([f"{tmp_path}/{pattern}"])
    assert find_logs([f"{tmp_path}/*1"]) == [f"{tmp_path}/day_1"]


def test_a_pipe_is_refused_by_name(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match="is a pipe"):
        find_logs([str(tmp_path / "pipe")])


def test_a_flood_of_blank_lines_is_refused_and_a_spreadsheets_worth_is_not(cli, tmp_path):
    row = b"1" + b"\t" * 39 + b"\n"
    assert read(save(tmp_path / "sheet.tsv", row * 3 + b"\n" * (1 << 20) + row), CRITEO).count == 4
    flood = b"\n" * (8 << 20)
    for recipe in (CRITEO, load_recipe("text")):
        with pytest.raises(DataError, match="over 1,500,000 blank lines"):
            read(save(tmp_path / "flood.gz", gzip.compress(row * 300 + flood)), recipe)
    part = save(tmp_path / "part.txt", b"0.5\t3\t1\n" + flood)
    assert "blank lines" in cli("convert", part, tmp_path / "out", "--format", "parquet").err
