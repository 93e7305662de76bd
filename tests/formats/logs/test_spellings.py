"""A file as people save it gives the clean rows, or a message that names the flag that settles it."""

import bz2
import re
from math import inf

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctrmill
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features.recipe import load_recipe
from ctrmill.formats.logs.opening.log import Reading
from tests.support.logs_rig import SMALL, read, recipe_of, save

RECIPE = recipe_of("""
    columns = ["clicked", "unit price", "views", "città", "site"]
    labels = ["clicked"]
    numbers = [{fields = ["unit price", "views"]}]
    categories = [{fields = ["città", "site"]}]
""")
HEADER = list(RECIPE.columns)
ROWS = [[str(i % 2), f"{i}.5", str(995 + i), ["Forlì", "San Remo"][i % 2], "" if i % 3 else "a"] for i in range(30)]


def text(rows, separator=",", end="\n", cell="{}"):
    return "".join(separator.join(map(cell.format, row)) + end for row in rows)


def changed(index, change):
    return [[*row[:index], change(row[index]), *row[index + 1 :]] for row in ROWS]


HEADED = text([HEADER, *ROWS])
SAME = {
    "tabs": text(ROWS, "\t"),
    "pipes": text([HEADER, *ROWS], "|"),
    "hive": text(ROWS, "\x01"),
    "windows": "\ufeff" + text([HEADER, *ROWS], end="\r\n"),
    "doubled returns": text([HEADER, *ROWS], end="\r\r\n"),
    "old mac": text([HEADER, *ROWS], end="\r"),
    "no last line end": HEADED[:-1],
    "title and blank rows": 'Report, "draft\n\n,,,,\n' + text([HEADER, *ROWS[:9], [""] * 5, [" "], *ROWS[9:]]),
    "joined files": "\ufeff" + text([HEADER, *ROWS[:9]]) + "\ufeff" + text([HEADER, *ROWS[9:]]),
    "other case": text([[" CLICKED", "Unit_Price", "Views ", "citta", "Site"], *ROWS]),
    "other order": text([row[::-1] for row in [HEADER, *ROWS]], ";"),
    "index column": text([["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))]),
    "numbered header": text([range(5), *ROWS]),
    "numbered header and index": text([["", *range(5)], *([i, *row] for i, row in enumerate(ROWS))]),
    "stray spaces": text([HEADER, *ROWS], cell=" {} "),
    "quotes": text([HEADER, *ROWS], cell='"{}"'),
    "quotes between tabs": text([HEADER, *ROWS], "\t", cell='"{}"'),
    "spaces before quotes": text([HEADER, *ROWS], ", ", cell='"{}"'),
    "closing separators": text(ROWS, end=",\n"),
    "closing separators below the header": text([HEADER]) + text(ROWS, end=",\n"),
    "words for labels": text(changed(0, {"0": "FALSE", "1": "True"}.get)),
    "floats for labels": text(changed(0, "{}.0".format)),
    "exponents for labels": text(changed(0, "{}.000e+00".format)),
    "bzip2": bz2.compress(HEADED.encode()),
}
AMBIGUOUS = {
    "--decimal comma": (text(changed(1, lambda cell: cell.replace(".", ",")), ";"), {"decimal": "comma"}),
    "--decimal point": (text(changed(2, lambda cell: f'"{int(cell):,}"')), {"decimal": "point"}),
    "like 1.234,5": (
        text([HEADER, *([y, p.replace(".", ","), f"{int(v):,}".replace(",", "."), *c] for y, p, v, *c in ROWS)], ";"),
        {"decimal": "comma"},
    ),
    "--encoding, as in cp1252": (HEADED.encode("cp1252"), {"encoding": "cp1252"}),
    "or utf-16": (HEADED.encode("utf-16"), {"encoding": "utf-16"}),
    "--pad-rows": (re.sub(",\n", "\n", text(ROWS)), {"pad_rows": True}),
    "--skip-columns 1;": (text([i, *row] for i, row in enumerate(ROWS)), {"skip_columns": 1}),
    "numbers, pass --skip-columns 1": (text([HEADER, *([i, *row] for i, row in enumerate(ROWS))]), {"skip_columns": 1}),
    "--header yes": (text([["a", "b", "d", "e", "f"], *ROWS]), {"header": "yes"}),
    "--columns": (text(row[::-1] for row in ROWS), {"columns": ",".join(HEADER[::-1])}),
    "--separator": (text(ROWS, "~"), {"separator": "~"}),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    rows = read(save(tmp_path_factory.mktemp("clean") / "log", HEADED), RECIPE).rows
    assert rows[1] == {"clicked": 1, "unit price": 1.5, "views": 996, "città": "San Remo", "site": "", "row": 1}
    return rows


@pytest.mark.parametrize("name", SAME)
def test_a_respelled_log_gives_the_clean_rows(name, clean, tmp_path, caplog):
    found = read(save(tmp_path / "log", SAME[name]), RECIPE, 300)
    assert (found.rows, found.rejected, caplog.text) == (clean, [], "")


@pytest.mark.parametrize("flag", AMBIGUOUS)
def test_an_ambiguous_log_names_the_flag_that_gives_the_clean_rows(flag, clean, tmp_path):
    content, flags = AMBIGUOUS[flag]
    with pytest.raises(DataError, match=flag):
        read(save(tmp_path / "log", content), RECIPE)
    assert read(tmp_path / "log", RECIPE, 300, **flags).rows == clean


@pytest.mark.parametrize(
    "rows",
    [[row[1:] for row in ROWS], [row[1:] for row in [HEADER, *ROWS]], changed(0, "600{}".format)],
    ids=["bare", "headed", "ids"],
)
def test_an_unlabelled_log_is_read_only_when_asked(rows, clean, tmp_path):
    with pytest.raises(DataError, match="--unlabelled"):
        read(save(tmp_path / "log", text(rows)), RECIPE)
    expected = [{name: cell for name, cell in row.items() if name != "clicked"} for row in clean]
    assert read(tmp_path / "log", RECIPE, unlabelled=True).rows == expected
    assert read(save(tmp_path / "log", text(ROWS)), RECIPE, unlabelled=True).rows == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (HEADED.replace("views", "veiws"), "no column 'views', though it has 'veiws'"),
        (text([[*HEADER, "site"], *([*row, "b"] for row in ROWS)]), "several columns named 'site'"),
        (text([HEADER, *changed(1, "{} kg".format)]), "line 2: 'unit price' is '0.5 kg'"),
        (text([HEADER, *changed(0, {"0": "-1", "1": "2"}.get)]), "line 2: the label 'clicked' is '-1'"),
        (text(changed(2, lambda cell: f"{int(cell):,}".replace(",", "."))), "line 6: 'views' is '1.000'. Pass --dec"),
        ('[{"clicked": 1}]\n', "is JSON, but not one object a line"),
        (b"PK\x03\x04....", "damaged or cut short"),
        (b"PAR1....", "cannot be read as Parquet"),
    ],
    ids=range(8),
)
def test_a_log_that_cannot_be_right_is_refused_with_the_cause(content, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        read(save(tmp_path / "log", content), RECIPE)


def test_rows_above_a_stray_header_are_not_taken_for_a_title(clean, tmp_path):
    found = read(save(tmp_path / "log", text([*ROWS[:5], HEADER, *ROWS[5:]])), RECIPE)
    assert (len(found.rows), [bad["line"] for bad in found.rejected]) == (len(clean), [6])


def test_hashes_that_a_spreadsheet_turned_into_numbers_earn_one_warning(tmp_path, caplog):
    for name, end in (("a", ""), ("b", "\n")):
        save(tmp_path / name, text([HEADER, *changed(4, lambda cell: cell and "4.78E+59")]) + end)
    assert read(tmp_path, RECIPE).count == 60
    assert [bool(re.search("spreadsheet .* of site into", message)) for message in caplog.messages] == [True]


@pytest.mark.parametrize("flags", [{"separator": "::"}, {"encoding": "hex"}, {"skip_columns": -1}, {"header": True}])
def test_flags_that_cannot_work_are_refused(flags):
    with pytest.raises(UsageError):
        Reading(**flags)


def test_real_spellings_of_criteo_logs(shared_data, caplog):
    folder, recipe = shared_data / "spellings", load_recipe("criteo")
    clean = read(folder / "clean.tsv", recipe).rows
    for path in folder.glob("same-*"):
        assert read(path, recipe, 20_000).rows == clean, path.name
    assert (len(clean), caplog.text) == (200, "")
    bare = [{name: cell for name, cell in row.items() if name != "label"} for row in clean]
    for name, flag, flags, rows in (
        ("id-but-no-label.csv", "--unlabelled", {"unlabelled": True}, bare),
        ("no-label.tsv", "--unlabelled", {"unlabelled": True}, bare),
        ("row-number-no-header.tsv", "--skip-columns 1", {"skip_columns": 1}, clean),
        ("trailing-tabs-trimmed.tsv", "--pad-rows", {"pad_rows": True}, clean),
    ):
        with pytest.raises(DataError, match=flag):
            read(folder / f"cause-{name}", recipe)
        assert read(folder / f"cause-{name}", recipe, **flags).rows == rows
    assert read(folder / "warn-spreadsheet-damaged.csv", recipe).count == 200
    assert "C3, C7, C15, C20" in caplog.text


def late(cells, last):
    """A log whose column `n` has `last` on line 303, below the rows that are inspected and two rejected ones."""
    return "y;n;c\n" + "".join(f"1;{cells[i % len(cells)]};a\n" for i in range(299)) + f"1;2\n7;8,5;a\n0;{last};a\n"


@pytest.mark.parametrize(
    ("cell", "decimal", "value"),
    [
        ("2,5", "comma", 2.5),
        ("-1,5e-3", "comma", -0.0015),
        ("1.234.567", "comma", 1234567),
        ("3.157", "comma", 3157),
        ("3.157", "point", 3.157),
        ("1,234", "point", 1234),
    ],
)
def test_a_doubtful_number_is_never_guessed_at(cell, decimal, value, tmp_path):
    log = save(tmp_path / "log", late(["7", "", "950"], cell))
    for size in (1 << 20, 500):
        if cell == "3.157":
            with pytest.raises(DataError, match=f"line 303: 'n' is '{cell}'. Pass --decimal"):
                read(log, SMALL, size)
        else:
            last = read(log, SMALL, size).rejected[-1]
            assert (last["line"], last["reason"][:19]) == (303, "'n' needs --decimal")
    assert read(log, SMALL, decimal=decimal).column("n")[-1] == value


@pytest.mark.parametrize(
    ("above", "cell", "value"),
    [("7", "2.5", 2.5), ("7", "0.157", 0.157), ("7.5", "3.157", 3.157), ("7", "a,b", inf)],
)
def test_a_late_cell_that_has_one_meaning_does_not(above, cell, value, tmp_path):
    assert read(save(tmp_path / "log", late([above], cell)), SMALL).column("n")[-1] == value


def test_parquet_text_is_held_to_the_same_rule_and_its_floats_are_not(tmp_path):
    for name, numbers in (("text", ["7"] * 300 + ["2,5"]), ("floats", [7.0] * 300 + [3.157])):
        pq.write_table(pa.table({"y": [1] * 301, "n": numbers, "c": ["a"] * 301}), tmp_path / name, 100)
    assert [bad["line"] for bad in read(tmp_path / "text", SMALL, 1).rejected] == [301]
    assert read(tmp_path / "floats", SMALL).column("n")[-1] == 3.157


@pytest.mark.parametrize("role", ["numbers = [{fields = ['n']}]", "targets = ['n']", "weight = 'n'"])
@pytest.mark.parametrize(
    ("separator", "above"), [(";", "750"), (";", "1500"), (";", ""), (";", "12.500"), ("\t", "12.500"), (",", "7")]
)
@pytest.mark.parametrize("last", ["a", '"a"'])
def test_a_point_that_may_part_thousands_stops_the_work_wherever_it_stands(role, separator, above, last, tmp_path):
    log = save(tmp_path / "log", ("y;n;c\n" + f"1;{above};a\n" * 300 + f"0;3.000;{last}\n").replace(";", separator))
    recipe = recipe_of(f"labels = ['y']\ncategories = [{{fields = ['c']}}]\n{role}")
    with pytest.raises(DataError, match=r"'n' is '(3.000|12.500)'. Pass --decimal"):
        read(log, recipe)
    assert 3000 in read(log, recipe, decimal="comma").rows[-1].values()


@pytest.mark.parametrize(
    "log", ["y,n,c\n1,12.500,a\n0,3.000,a\n", "y;n;c\n1;0.500;a\n0;3.000;a\n", "y,n,c\n1,1500,a\n0,3.000,a\n"]
)
def test_three_decimals_need_no_flag_where_the_log_shows_its_mark(log, tmp_path):
    assert read(save(tmp_path / "log", log), SMALL).column("n")[-1] == 3


def test_a_vector_is_read_in_its_usual_spellings_and_otherwise_rejects_its_row(tmp_path):
    good = [
        "[0.5, 2.0]",
        "[[0.5 2. ]]",
        "{0.5,2}",
        "['0.5', '2']",
        "[np.float32(0.5), np.int64(2)]",
        "tensor([0.5, 2.])",
    ]
    good += ["array([0.5, 2. ], dtype=float32)", "DenseVector([0.5, 2.0])", "(np.float64(0.5), np.float64(2.0))"]
    bad = ["[0.5, oops]", "[0.5 ...]", "[[0.5], [2]]", "(2,[0],[0.5])", "[1e39, 2]", "[inf, 2]", "[0.5]", "array(a, b)"]
    log = save(tmp_path / "log", "y\tv\n" + "".join(f"1\t{cell}\n" for cell in good + bad))
    found = read(log, recipe_of("labels = ['y']\nvectors = [{fields = ['v'], length = 2}]"))
    assert found.column("v") == [[0.5, 2]] * len(good)
    assert [row["text"] for row in found.rejected] == [f"1\t{cell}" for cell in bad]


def test_a_number_that_mostly_cannot_be_read_below_the_first_rows_publishes_nothing(tmp_path):
    log = save(tmp_path / "log", "y,n\n" + "1,5\n" * 300 + "0,5 kg\n" * 400)
    with pytest.raises(DataError, match="values of 'n' in the training rows cannot be read"):
        ctrmill.prepare(log, recipe={"labels": ["y"], "numbers": [{"fields": ["n"]}]}, out=tmp_path / "store")
    assert not list(tmp_path.glob("store/*/manifest.json"))
