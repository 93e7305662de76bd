"""`similar`, `evaluate`, `export` and `fit --vectors`, with gensim and TensorBoard as the judges."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gensim.models import KeyedVectors
from tensorboard.plugins import base_plugin
from tensorboard.plugins.projector.projector_plugin import ProjectorPlugin
from werkzeug.test import Client

import ctrmill
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.features import vocabulary
from ctrmill.formats.store.versions import VOCABULARY
from ctrmill.train.embeddings import tables
from tests.support import corpus, rows

WORDS = [f"{topic}{number}" for topic in "abcd" for number in range(8)]


def train(folder, sentences, min_count=1, **flags):
    version = corpus.version(folder / "store", sentences, min_count)
    settings = {"embedding_dim": 8, "subsample": 0.0, "batch_size": 256, "tensorboard": False}
    return ctrmill.fit(version.path, out=folder / "run", model="word2vec", set=settings, **flags).path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    sentences = [*corpus.topics(), ["once"], ["né", "<b>"] * 2]
    return train(tmp_path_factory.mktemp("words"), sentences, 2, towers=2, shard_tables=True)


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "CHUNK_ROWS", 7)
        return ctrmill.export(run, out=tmp_path_factory.mktemp("vectors")).path


@pytest.fixture(scope="module")
def peer(exported):
    return KeyedVectors.load_word2vec_format(f"{exported}/vectors.bin", binary=True)


def test_gensim_loads_both_formats_exactly(run, exported, peer):
    text = KeyedVectors.load_word2vec_format(f"{exported}/vectors.txt")
    assert text.index_to_key == peer.index_to_key
    for loaded in (text, peer):
        np.testing.assert_array_equal(loaded[sorted(loaded.index_to_key)], rows.weights(run)["vectors"][2:])
    assert sorted(peer.index_to_key) == sorted([*WORDS, "né", "<b>"])
    with pytest.raises(UsageError, match="new or empty"):
        ctrmill.export(run, out=exported)


def test_tensorboards_projector_serves_the_vectors_and_their_names(exported, peer):
    routes = ProjectorPlugin(base_plugin.TBContext(logdir=exported)).get_plugin_apps()
    tensor, metadata = (Client(routes[route]).get("/?run=.&name=vectors").data for route in ("/tensor", "/metadata"))
    np.testing.assert_array_equal(np.frombuffer(tensor, np.float32).reshape(-1, 8), peer.vectors)
    names, counts = zip(*(line.split("\t") for line in metadata.decode().splitlines()[1:]), strict=True)
    assert list(names) == peer.index_to_key
    assert sorted(map(int, counts), reverse=True) == list(map(int, counts))


def test_white_space_in_a_name_cannot_break_the_formats(tmp_path, caplog):
    ctrmill.export(train(tmp_path, [["red shoe", "a\nb"]], max_steps=0), out=tmp_path / "out")
    assert KeyedVectors.load_word2vec_format(tmp_path / "out/vectors.txt").index_to_key == ["a_b", "red_shoe"]
    assert "White space is written as _ in 2 values" in caplog.text
    with pytest.raises(DataError, match="several values become 'a_b'"):
        ctrmill.export(train(tmp_path / "2", [["a b", "a_b"]], max_steps=0), out=tmp_path / "never")
    assert not (tmp_path / "never").exists()


@pytest.mark.parametrize("command", ["rank", "slim --keep 1 --out out", "predict log --out out.csv", "compare RUN log"])
def test_commands_for_click_models_say_that_this_is_not_one(cli, run, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, *rest = command.split()
    done = cli(name, run, *(run if word == "RUN" else word for word in rest))
    assert done.code == 2 and "is a run of word2vec" in done.err


def test_similar_finds_a_words_own_topic(cli, run, peer):
    found = cli("similar", run, "b3", "--top", 7, "--json").json["neighbours"]
    assert {each["token"][0] for each in found} == {"b"}
    expected = [(token, pytest.approx(cosine, abs=1e-5)) for token, cosine in peer.most_similar("b3", topn=7)]
    assert [(each["token"], each["cosine"]) for each in found] == expected
    assert "<b>" in cli("similar", run, "né", "--top", 99).out
    assert cli("similar", run, "once").code == 2
    assert "Did you mean 'b3'" in cli("similar", run, "b3x").err


def test_word_pairs_score_as_in_gensim_however_they_are_saved(cli, run, peer, tmp_path):
    random = np.random.default_rng(0)
    pairs = [(*random.choice(WORDS, 2, replace=False), random.integers(4)) for _ in range(40)] + [("a1", "once", 1)]
    (tmp_path / "tabs").write_text("# a comment\n" + "".join(f"{a}\t{b}\t{rating}\n" for a, b, rating in pairs))
    (tmp_path / "spaces").write_text("".join(f"{a}  {b} {rating}\n\n" for a, b, rating in pairs))
    lines = ["Word 1,Word 2,Human (mean)", *(f"{a.upper()},{b},{rating}" for a, b, rating in pairs)]
    (tmp_path / "csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    expected = peer.evaluate_word_pairs(tmp_path / "tabs")[1][0]
    for name in ("tabs", "spaces", "csv"):
        found = cli("evaluate", run, tmp_path / name, "--json").json
        assert (found["questions"], found["answered"], found["spearman"]) == (41, 40, pytest.approx(expected, abs=1e-4))


def test_analogies_score_as_in_gensim(cli, run, peer, tmp_path):
    random = np.random.default_rng(0)
    lines = [f"a{a} a{b} c{c} c{d}" for a, b, c, d in (random.permutation(8)[:4] for _ in range(200))]
    (tmp_path / "file").write_text("\n".join([": one", *lines[:50], ": two", *lines[50:], ": none", "a1 a2 a3 once"]))
    expected, sections = peer.evaluate_word_analogies(tmp_path / "file")
    found = cli("evaluate", run, tmp_path / "file", "--json").json
    assert 0 < expected == found["accuracy"]
    assert [each["accuracy"] for each in found["sections"][::2]] == [len(sections[0]["correct"]) / 50, None]
    assert "200 of 201 analogies" in cli("evaluate", run, tmp_path / "file").out


@pytest.mark.parametrize(
    ("text", "message"),
    [("a1 a2 1\na1 a3 high", "line 2: 'high'"), ("a1 a2 1\n\na1 a2 a3 a4", "line 3 has 4"), ("# only", "no questions")],
)
def test_a_bad_question_is_named(run, tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(DataError, match=message):
        ctrmill.evaluate(run, tmp_path / "file")


def test_a_click_models_field_starts_from_the_vectors_of_its_raw_values(cli, run, peer, tmp_path):
    version = rows.version(tmp_path / "store", [rows.rows(50)])
    values = [["b", "b", "b", "b", "c", "a"], ["", "d7", "once", "a0", "d7", "other"], [20, 22, 23, 30, 42, 2], [9] * 6]
    pq.write_table(pa.table(values, schema=vocabulary.SCHEMA), files.join(version.path, VOCABULARY))

    def fit(name, *flags):
        return cli("fit", version.path, "--out", tmp_path / name, "--model=deepfm", "--max-steps", 0, *flags)

    assert fit("plain").code == 0
    assert "2 of the 3 values" in fit("seeded", "--vectors", f"b={run}", "--towers", 2, "--shard-tables").err
    expected = rows.weights(tmp_path / "plain")
    expected["vectors"][[22, 30]] = peer[["d7", "a0"]]
    rows.assert_same(expected, rows.weights(tmp_path / "seeded"))
    for flags, message in (
        ((f"b={run}", "--set", "embedding_dim=4"), "are 8 wide"),
        ((f"x={run}",), "'x' is not one of"),
        ((f"a={run}",), "No value of 'a'"),
        ((f"b={tmp_path / 'plain'}",), "is a run of deepfm"),
    ):
        assert message in " ".join(fit("refused", "--vectors", *flags).err.split())
