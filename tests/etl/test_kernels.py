"""The compiled kernels of `prepare` on random input, against Arrow and NumPy. The last test repeats all with bounds
checks on."""

import os
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyarrow import csv

from ctrmill.etl.engines import fragments
from ctrmill.etl.stages import count
from ctrmill.formats.features.block import bincount
from ctrmill.formats.features.strings import StringIndex
from ctrmill.formats.features.vocabulary import hash_values
from ctrmill.formats.logs.opening import delimited

ROUNDS = 300
SIZES = 0, 0, 1, 2, 7, 8, 8, 9, 15, 16, 17, 63, 64, 65, 1100  # around a word, a vector, and the hashed length


@pytest.fixture
def dice():
    return random.Random(0)


def texts(dice, rows):
    """Values that repeat, and that often differ only in their last byte or their size."""
    letters = dice.choice(["a", "a\0", 'ab é"字\x0b\x7f'])
    stems = ["".join(dice.choices(letters, k=dice.choice(SIZES))) for _ in range(dice.choice((1, 5, 60)))]
    return [dice.choice(stems) + dice.choice(("", "", "", "\0", "b")) for _ in range(rows)]


def sliced(values, kind="string"):
    """An array that starts inside its buffers."""
    return pa.array(["before", *values], kind)[1:]


def by_arrow(lines, separator, width):
    """The columns as Arrow reads them, or None if it does not find one whole row a line."""
    names = list(map(str, range(width)))
    try:
        table = csv.read_csv(
            pa.py_buffer("".join(lines).encode()),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 24),
            csv.ParseOptions(delimiter=separator, quote_char=False),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return [column.combine_chunks().dictionary_encode() for column in table] if len(table) == len(lines) else None


def test_delimited_text_gives_arrows_dictionaries_or_is_refused_as_arrow_refuses_it(dice):
    refused = 0
    for _ in range(ROUNDS):
        rows, width, separator = dice.choice((1, 2, 30, 200)), dice.choice((2, 3, 40)), dice.choice("\t,\x01")
        lines = [separator.join(row) for row in zip(*(texts(dice, rows) for _ in range(width)), strict=True)]
        if dice.random() < 0.4:
            line = lines[at := dice.randrange(rows)]
            faults = line.replace(separator, "x", 1), line + separator, line.replace(separator, f"\rx{separator}", 1)
            lines[at] = "x" + dice.choice(faults)
        lines = [line + dice.choice(("\n", "\r\n")) for line in lines[:-1]] + [lines[-1] + dice.choice(("", "\n"))]
        wanted, expected = dice.sample(range(width), dice.randint(1, width)), by_arrow(lines, separator, width)
        if expected:
            found = delimited.columns(sliced(lines, "binary"), separator, width, wanted)
            assert found == [expected[index] for index in wanted]
        else:
            refused += 1
            with pytest.raises(pa.ArrowInvalid):
                delimited.columns(sliced(lines, "binary"), separator, width, wanted)
    assert ROUNDS / 4 < refused < ROUNDS / 2


def test_line_ends_are_found_in_any_bytes(dice):
    for size in range(ROUNDS):
        content = np.array(dice.choices([10, 13, 34, 255], [dice.random() ** 4, 1, 0.01, 1], k=size), np.uint8)
        assert delimited.line_ends(content).tolist() == (np.flatnonzero(content == 10) + 1).tolist()
        assert delimited.contains(content, b'"') == (34 in content)


def test_counts_are_arrows(dice):
    for _ in range(ROUNDS):
        values = sliced(texts(dice, dice.randrange(200)))
        fields = np.array(dice.choices((0, 1, 9999), k=len(values)), np.uint16)
        owners, firsts = count.distinct(fields, values, dice.choice((1, 64)))
        sizes = np.bincount(owners)
        expected = pa.table({"field": fields, "value": values}).group_by(["field", "value"])
        found = zip(fields[firsts].tolist(), values.take(firsts).to_pylist(), sizes.tolist(), strict=True)
        assert sorted(found) == sorted(
            tuple(row.values()) for row in expected.aggregate([([], "count_all")]).to_pylist()
        )

        coded, mask = values.dictionary_encode(), fields > 0
        tallied = zip(
            coded.dictionary.to_pylist(), bincount(np.asarray(coded.indices), len(coded.dictionary), mask), strict=True
        )
        assert Counter(dict(tallied)) == Counter(values.filter(mask).to_pylist())


def test_a_lookup_finds_what_arrow_finds(dice):
    for _ in range(ROUNDS):
        values = sliced(texts(dice, dice.randrange(200)))
        known = values[: dice.randrange(100)].unique()
        expected = pc.index_in(values, known).fill_null(-1).to_pylist()
        assert StringIndex(known, np.arange(len(known))).find(values).tolist() == expected


def test_a_values_hashes_do_not_depend_on_its_neighbours(dice):
    values = texts(dice, ROUNDS)
    for hashed in (hash_values, lambda column: count.hashes(np.zeros(len(column), np.uint16), column)):
        assert hashed(sliced(values)).tolist() == [hashed(pa.array([value]))[0] for value in values]


def test_fragments_hold_the_rows_in_the_order_of_a_stable_sort(dice):
    for _ in range(ROUNDS):
        rows, keys, layout = (
            dice.randrange(50),
            dice.choice((1, 7)),
            fragments.RowFormat([("row", "<i8")], dice.randrange(3)),
        )
        records, chosen = np.zeros(rows, layout.record), np.array(dice.choices(range(keys), k=rows), np.int64)
        records["row"], columns = range(rows), [texts(dice, rows) for _ in range(layout.strings)]
        found, strings = layout.gather([layout.scatter(np.arange(keys), chosen, records, [*map(sliced, columns)])])
        assert found["row"].tolist() == np.argsort(chosen, kind="stable").tolist()
        assert strings.to_pylist() == [column[row].encode() for row in found["row"] for column in columns]


@pytest.mark.parametrize("code", [-1, 3])
def test_a_code_or_a_key_out_of_range_is_an_error(code):
    codes, layout = np.array([0, code]), fragments.RowFormat([("row", "<i8")], 0)
    with pytest.raises(IndexError, match="do not match"):
        bincount(codes, 3)
    with pytest.raises(IndexError, match="does not exist"):
        layout.scatter(np.arange(3), codes, np.zeros(2, layout.record), [])


@pytest.mark.slow
def test_no_kernel_leaves_its_arrays():
    if os.environ.get("NUMBA_BOUNDSCHECK"):
        with pytest.raises(IndexError):  # so the checks are really on
            count.hashes(np.zeros(1, np.uint16), pa.array(["a", "b"]))
        return
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__
    done = subprocess.run(command, env=os.environ | {"NUMBA_BOUNDSCHECK": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
