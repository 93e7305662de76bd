import random
from collections import Counter

import pytest

import ctrmill
from ctrmill.formats.store import datasets
from ctrmill.formats.store.id_map import with_ids_of
from tests.support.prepare_rig import counts, line, prepare, read, save, summary, vocabulary


def day(number):
    """Values that come, stay for a few days, and sometimes return."""
    dice = random.Random(number)
    return [f"v{(3 * number + int(dice.expovariate(0.2))) % 24}" if dice.random() < 0.9 else "" for _ in range(60)]


@pytest.fixture(scope="module")
def lineage(tmp_path_factory):
    """Only the third version is told to forget. The later ones inherit that."""
    folder, versions = tmp_path_factory.mktemp("days"), []
    for number in range(9):
        log = save(
            folder / f"{number}.tsv", [line(row, row % 2, c=value, tags=value) for row, value in enumerate(day(number))]
        )
        flags = ({"parent": versions[-1].path} if versions else {}) | ({"forget_after": 2} if number == 2 else {})
        versions.append(prepare(folder, log, split="1,0,0", shuffle=False, **flags))
    return versions


def test_a_value_unseen_for_two_versions_loses_its_id_and_its_count(lineage):
    total, last_seen, missing = Counter(), {}, 0
    for number, version in enumerate(lineage):
        total.update(filter(None, day(number)))
        last_seen |= dict.fromkeys(day(number), number)
        total = Counter({value: count for value, count in total.items() if number - last_seen[value] < 2})
        missing += day(number).count("")
        assert counts(version) == total
        assert {value: count for value, (_, count) in vocabulary(version).items()} == {
            v: n for v, n in total.items() if n >= 3
        }
        stored = datasets.vocabulary.read_vocabulary(version.vocabulary).to_pylist()
        assert sorted(row["id"] for row in stored) == list(range(version.manifest.ids))
        reserved = {row["value"]: row["count"] for row in stored if row["field"] == "c" and not row["value"]}
        assert reserved == {"": missing, None: sum(count for count in total.values() if count < 3)}
    assert lineage[-1].manifest.numbering > 2


@pytest.mark.parametrize(("source", "target"), [(1, 5), (6, 3)])
def test_rows_are_read_with_the_ids_of_another_version(lineage, source, target):
    rows, onto = read(with_ids_of(lineage[source], lineage[target]), "train"), lineage[target]

    def ids(field):
        had_ids, own = vocabulary(lineage[source], field), summary(onto, field)
        known = {value: entry for value, entry in vocabulary(onto, field).items() if value in had_ids}
        return [known.get(value, [own.rare_id])[0] if value else own.missing_id for value in day(source)]

    assert rows.sparse[:, 0].tolist() == ids("c")
    assert rows.lists[0].to_pylist() == [
        [id] if value else [] for id, value in zip(ids("tags"), day(source), strict=True)
    ]


def test_a_version_outlives_its_ancestors(lineage, tmp_path):
    store = lineage[-1].path.rpartition("/")[0]
    ctrmill.convert(lineage[-1].path, tmp_path / "copy", format="parquet")
    assert not ctrmill.gc_versions(store).removed
    assert len(ctrmill.gc_versions(store, keep=1).removed) == 8
    assert ctrmill.verify_version(tmp_path / "copy").rows == 60
    child = prepare(tmp_path, save(tmp_path / "next.tsv", [line(0, c="v1")]), parent=tmp_path / "copy", split="1,0,0")
    assert set(counts(child)) == {*filter(None, day(8)), "v1"}
