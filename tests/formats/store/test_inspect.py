import json
import shutil
from datetime import UTC, datetime

import numpy as np
import pytest
from scipy.stats import ks_2samp

import ctrmill
from ctrmill.formats.store.versions import open_version
from tests.support.stores import age, build, contents

A, B, C = "a" * 16, "b" * 16, "c" * 16


def changes(a, b):
    return {change.field: change for change in ctrmill.diff_versions(a.path, b.path).fields}


def test_list_puts_the_newest_first_and_reports_what_it_cannot_read(cli, tmp_path):
    build(tmp_path, "c")
    (tmp_path / C / "manifest.json").write_text("{")
    parent = build(tmp_path, "a")
    age(tmp_path, hours=24)
    build(tmp_path, "b", "abcdefgh", parent=parent, negative_rate=0.5)
    (tmp_path / ("d" * 16) / "train").mkdir(parents=True)
    outcome = cli("versions", "list", tmp_path, "--json")
    new, old = outcome.json["versions"]
    assert (new["version"], new["parent"], new["tags"], old["version"], old["tags"]) == (B, A, ["latest"], A, [])
    assert (new["rows"], new["click_rate"]) == ({"train": 8, "valid": 0, "test": 0}, 2 / (2 + 6 / 0.5))
    assert (datetime.now(UTC) - datetime.fromisoformat(old["created"])).days == 1
    assert outcome.json["unreadable"] == [C]
    assert f"{C}/manifest.json is damaged" in outcome.err
    assert A in cli("versions", "list", tmp_path).out


@pytest.mark.parametrize("command", ["list", "show", "verify", "gc"])
def test_a_folder_that_is_no_store_is_refused(cli, tmp_path, command):
    outcome = cli("versions", command, tmp_path / "typo")
    assert (outcome.code, "typo" in outcome.err, list(tmp_path.iterdir())) == (2, True, [])


def test_show_gives_settings_lineage_and_rates(cli, tmp_path):
    parent = build(tmp_path, "b", parent=build(tmp_path, "a"))
    build(tmp_path, "c", "aaaaa--z", parent=parent, min_count=2, settings={"seed": 0})
    shown = cli("versions", "show", tmp_path, "--json").json
    assert shown["lineage"] == [B, A]
    assert (shown["settings"]["seed"], shown["settings"]["recipe.min_count"]) == (0, 2)
    rates = {"field": "city", "ids": 4, "missing": 2 / 8, "unreadable": 0, "rare": 1 / 8, "coverage": 5 / 8}
    assert shown["fields"][1] == rates


def test_markup_and_control_codes_in_names_stay_text(cli, tmp_path):
    for digit, field in (("a", "city"), ("b", "[red]<script>=1+1\x1b[2J")):
        build(tmp_path, digit, field=field)
    for arguments in (["show", tmp_path], ["diff", tmp_path / A, tmp_path]):
        out = cli("versions", *arguments).out
        assert r"[red]<script>=1+1\x1b[2J" in out
        assert "\x1b" not in out


def test_diff_gives_settings_vocabulary_and_drift(cli, tmp_path):
    build(tmp_path, "a", "aaaabb--")
    build(tmp_path, "b", "aabbcccd", format="parquet", settings={"seed": 1})
    found = cli("versions", "diff", f"{tmp_path}@a", tmp_path, "--json").json
    settings = [tuple(change.values()) for change in found["settings"]]
    assert settings == [("format", "tfrecord", "parquet"), ("seed", None, 1)]
    drifts = [(field["field"], field["drift"], field["added"], field["removed"]) for field in found["fields"]]
    assert drifts == [("city", 0.5, 2, 0), ("price", 0, None, None)]


def test_a_threshold_is_not_drift_but_other_values_are(tmp_path):
    plain = build(tmp_path, "a", "aaaabbcd")
    assert changes(plain, build(tmp_path, "b", "aaaabbcd", min_count=3))["city"].drift == 0
    assert changes(plain, build(tmp_path, "c", "wwwwxxyz"))["city"].drift == 1


def test_a_childs_drift_is_that_of_its_new_rows_alone(tmp_path):
    parent = build(tmp_path, "a", "a" * 60 + "b" * 39 + "c", min_count=2)
    child = build(tmp_path, "b", "bbbc", parent=parent, min_count=2)
    assert changes(parent, child)["city"].drift == changes(child, parent)["city"].drift == pytest.approx(0.6)
    assert (changes(parent, child)["city"].added, changes(child, parent)["city"].removed) == (1, 1)


def test_numbers_are_compared_before_their_scaling(tmp_path):
    rng = np.random.default_rng(0)
    prices = rng.poisson(3, 400), rng.poisson(3.3, 300)
    a, b = (build(tmp_path, digit, "a" * len(each), prices=each) for digit, each in zip("ab", prices, strict=True))
    assert changes(a, b)["price"].drift == pytest.approx(ks_2samp(*prices, method="asymp").statistic)


@pytest.mark.parametrize("format", ["tfrecord", "ofrecord", "parquet", "text"])
def test_verify_names_every_damaged_file(cli, tmp_path, format):
    version = build(tmp_path, "a", format=format)
    assert cli("versions", "verify", tmp_path, "--json").json["rows"] == 4
    first, second, vocabulary = (tmp_path / A / part.path for part in version.parts)
    shutil.copy(first, first.with_name("part-7"))
    first.with_name("_SUCCESS").touch()
    first.write_bytes(first.read_bytes()[:-1] + b"~")
    second.write_bytes(second.read_bytes()[:-1])
    vocabulary.unlink()
    outcome = cli("versions", "verify", tmp_path)
    assert outcome.code == 3
    faults = dict(line.strip().split(": ", 1) for line in outcome.err.splitlines()[1:-1])
    assert faults.keys() == {"train/part-7", *(part.path for part in version.parts)}
    for part, cause in zip(version.parts, ["digest", "bytes, not", "is missing"], strict=True):
        assert cause in faults[part.path]
    assert cli("versions", "diff", tmp_path, tmp_path).code == 3


@pytest.mark.parametrize(
    ("keys", "value", "fault"),
    [
        (["splits", "train", "parts", 0, "rows"], 3, "has 2 rows"),
        (["splits", "train", "positives"], [2], "has [1] positive rows, not [2]"),
        (["files", 0, "rows"], 9, "has 4 rows, not 9"),
        (["rejected"], 1, "lists 0 lines, not 1"),
        (["ids"], 3, "has ids from 2 to 3"),
        (["id"], B, f"belongs to version {B}"),
    ],
)
def test_verify_checks_every_count(cli, tmp_path, keys, value, fault):
    build(tmp_path, "a")
    path = tmp_path / A / "manifest.json"
    place = manifest = json.loads(path.read_text())
    for key in keys[:-1]:
        place = place[key]
    place[keys[-1]] = value
    del manifest["checksum"]  # as if its writer had miscounted
    path.write_text(json.dumps(manifest))
    outcome = cli("versions", "verify", tmp_path)
    assert outcome.code == 3
    assert fault in outcome.err


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ('"shift": 1.5', '"shift": 1.6', "checksum differs"),
        ('"valid"', '"valod"', "checksum differs"),
        ('"train/part-00000', '"../part-00000', "must stay inside"),
        ('"train/part-00000', '"/part-00000', "must stay inside"),
    ],
)
def test_a_changed_manifest_is_refused_but_a_reindented_one_is_not(tmp_path, old, new, fault):
    version = build(tmp_path, "a")
    path = tmp_path / A / "manifest.json"
    text = json.dumps(json.loads(path.read_text()), sort_keys=True)
    path.write_text(text)
    assert open_version(tmp_path).manifest.statistics == version.manifest.statistics
    path.write_text(text.replace(old, new))
    with pytest.raises(ctrmill.DataError, match=fault):
        open_version(tmp_path)


def test_a_changed_vocabulary_is_never_shown_or_compared(cli, tmp_path):
    build(tmp_path, "a", "abab"), build(tmp_path / "other", "b", "baba")
    shutil.copy(tmp_path / "other" / B / "vocabulary.parquet", tmp_path / A)
    for outcome in cli("head", tmp_path, "--decode"), cli("versions", "diff", tmp_path, tmp_path / "other"):
        assert outcome.code == 3
        assert "vocabulary.parquet is missing or damaged" in outcome.err


def test_converted_rows_for_scoring_do_not_become_the_latest(tmp_path):
    scoring = build(tmp_path, "a", settings={"frozen": True})
    build(tmp_path, "b")
    for _ in range(2):
        ctrmill.convert(scoring.path, tmp_path, format="parquet")
        assert open_version(tmp_path).manifest.id == B


def test_a_tag_is_set_moved_and_deleted(cli, tmp_path):
    build(tmp_path, "a"), build(tmp_path, "b")
    assert cli("versions", "tag", f"{tmp_path}@aa", "v1.0", "--json").json["previous"] is None
    assert open_version(f"{tmp_path}@v1.0").manifest.id == A
    assert cli("versions", "tag", tmp_path, "v1.0").out == f"The tag v1.0 names {B}. It named {A}.\n"
    assert cli("versions", "tag", tmp_path, "v1.0", "--delete").code == 0
    for name in ("v1.0", "latest", f"../{A}/manifest.json"):
        assert cli("versions", "tag", tmp_path, name, "--delete").code == 2
    assert cli("versions", "show", f"{tmp_path}@v1.0").code == 2


@pytest.mark.parametrize("name", ["", "../x", "a/b", ".hidden", "a@b", "two words", "x\n", "x" * 65, B])
def test_a_name_that_could_not_be_found_again_is_no_tag(cli, tmp_path, name):
    build(tmp_path, "a")
    before = contents(tmp_path)
    assert cli("versions", "tag", tmp_path, name).code == 2
    assert contents(tmp_path) == before


def test_a_copy_outside_a_store_verifies_but_cannot_be_tagged(cli, tmp_path):
    shutil.copytree(build(tmp_path / "store", "a").path, tmp_path / "copy")
    assert cli("versions", "verify", tmp_path / "copy").code == 0
    assert cli("versions", "tag", tmp_path / "copy", "x").code == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", "store"]
