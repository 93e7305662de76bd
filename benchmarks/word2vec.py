"""word2vec beside gensim; and the time of a step on 1 to 8 towers, with sparse and with dense averaging.

python -m benchmarks.word2vec --corpus news.txt --pairs EN-WS-353-ALL.txt --analogies questions-words.txt

With no corpus, one of --words words is generated, and only speed is shown.
"""

import argparse
import json
import os
import resource
import shutil
import sys
from functools import partial

import numpy as np
from gensim.models import KeyedVectors

import ctrmill
from benchmarks.harness import SCRATCH, measure, print_table
from ctrmill.formats.store.versions import open_version
from ctrmill.train.engine import runtime

FOLDER = SCRATCH / "word2vec"
CTRMILL = sys.executable, "-c", "from ctrmill.jobs.cli import main; main()"
TABLE_WORDS = 50_000

# From a file is gensim's fastest way: it takes no lock in Python.
GENSIM = """
import sys, time
from gensim.models import Word2Vec
corpus, out, epochs, workers = sys.argv[1:]
model = Word2Vec(vector_size=128, window=5, negative=5, min_count=5, sg=1, workers=int(workers))
model.build_vocab(corpus_file=corpus)
start = time.perf_counter()
model.train(corpus_file=corpus, total_words=model.corpus_total_words, epochs=int(epochs))
print(time.perf_counter() - start)
model.wv.save_word2vec_format(out, binary=True)
"""


def generate(path, words):
    """Sentences of 20 words, by Zipf's law."""
    shares = 1 / np.arange(1, TABLE_WORDS + 1)
    ids = np.random.default_rng(0).choice(TABLE_WORDS, (words // 20, 20), p=shares / shares.sum())
    np.savetxt(path, ids, "w%d")
    return path


def with_cpu_seconds(command):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    return measure(command), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def quality(path, options):
    """gensim scores both programs' vectors."""
    vectors = KeyedVectors.load_word2vec_format(path, binary=True)
    return (
        f"{vectors.evaluate_word_pairs(options.pairs)[1][0]:.3f}" if options.pairs else "",
        f"{vectors.evaluate_word_analogies(options.analogies)[0]:.1%}" if options.analogies else "",
    )


def beside_gensim(corpus, options):
    run, epochs = FOLDER / "run", options.epochs
    words = open_version(FOLDER / "data").manifest.fields[0].values * epochs
    fit = "fit", FOLDER / "data", "--out", run, "--model", "word2vec", "--epochs", epochs, "--set", "negatives=5"
    ours, our_cpu = with_cpu_seconds([*CTRMILL, *fit, "--json"])
    fitted, batch = json.loads(ours.output), json.loads((run / "run.json").read_text())["settings"]["batch_size"]
    ctrmill.export(run, out=FOLDER / "vectors")
    peer, peer_cpu = with_cpu_seconds(
        [sys.executable, "-c", GENSIM, corpus, FOLDER / "gensim.bin", epochs, os.cpu_count()]
    )
    rows = [
        (name, f"{words / seconds:,.0f}", f"{usage.seconds:.0f}", f"{cpu:.0f}", *quality(FOLDER / vectors, options))
        for name, seconds, usage, cpu, vectors in (
            ("ctrmill", fitted["steps"] * batch / fitted["rows_per_second"], ours, our_cpu, "vectors/vectors.bin"),
            ("gensim", float(peer.output), peer, peer_cpu, "gensim.bin"),
        )
    ]
    header = "", "words/s in training", "seconds in all", "CPU seconds in all", "word pairs", "analogies"
    print_table(f"{epochs} epochs of {words // epochs:,} words: 128 wide, window 5, 5 negatives", header, rows)


def densely(network):
    """Make each lookup read every row of its tables. A tower's gradient is then as large as they are."""
    from ctrmill.train.embeddings.lookups import Wanted

    def find(lookup, towers):
        uses = {(rank, name): arrays[name] for rank, arrays in towers.items() for name in lookup.spec.inputs}
        return [Wanted(np.arange(lookup.spec.rows), uses)]

    for lookup in network.lookups:
        lookup.find = partial(find, lookup)


def step_times(version, towers, batch_size, steps):
    """Milliseconds a step, sparse and dense. Both must reach the same loss."""
    from ctrmill.train.data.fields import Fields
    from ctrmill.train.data.parts import of_split
    from ctrmill.train.devices.towers import Towers
    from ctrmill.train.engine.loop import Loop
    from ctrmill.train.engine.network import Network
    from ctrmill.train.models import registry

    settings = registry.check_settings({"architecture": "word2vec", "batch_size": batch_size})
    fields = Fields(schema=version.manifest.schema, ids=max(version.manifest.ids, TABLE_WORDS))
    times, losses = [], []
    for dense in (False, True):
        network = Network(partial(registry.build, settings, fields), Towers(towers))
        network.randomise()
        network.model.read_counts(version)
        if dense:
            densely(network)
        loop = Loop(network, of_split([version], "train"), max_steps=steps + 1)
        loop.run()
        times.append(f"{1000 * loop.total.seconds / steps:.1f}")
        losses.append(loop.loss)
    np.testing.assert_allclose(*losses, rtol=1e-4)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", help="a sentence a line")
    parser.add_argument("--pairs", help="rated word pairs")
    parser.add_argument("--analogies", help="analogy questions")
    parser.add_argument("--words", type=int, default=3_000_000, help="of the generated corpus")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5, help="timed for each cell of the towers' table; 0 skips it")
    options = parser.parse_args()
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    corpus = options.corpus or generate(FOLDER / "corpus.txt", options.words)
    prepared = measure([*CTRMILL, "prepare", corpus, "--out", FOLDER / "data", "--recipe", "text"])
    print(f"prepare took {prepared.seconds:.0f} s, and at most {prepared.peak_bytes / 2**30:.1f} GiB.")
    runtime.start()
    from ctrmill.train.devices.towers import reserve_cpu_devices

    reserve_cpu_devices()
    beside_gensim(corpus, options)
    if options.steps:
        version = open_version(FOLDER / "data")
        rows = [
            (towers, *(each for size in (128, 16_384) for each in step_times(version, towers, size, options.steps)))
            for towers in (1, 2, 4, 8)
        ]
        header = "towers", "batch 128, sparse", "dense", "batch 16,384, sparse", "dense"
        print_table(f"Milliseconds a step, on tables of {max(version.manifest.ids, TABLE_WORDS):,} × 128", header, rows)


if __name__ == "__main__":
    main()
