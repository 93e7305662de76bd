"""Runs benchmarks, one at a time, and puts their tables between the markers in docs/performance.md."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path("docs/performance.md")

# Each benchmark's command. A word with a slash in front is a file in the --real folder.
BLOCKS = {
    "prepare": "prepare --only peers",
    "cores": "prepare --only cores",
    "small": "small",
    "spark": "prepare --only spark --rows 6000000",
    "growth": "prepare --only scaling",
    "days": "prepare --only days --rows 8000000",
    "enrich": "enrich",
    "movielens": "movielens /ml-100k/enriched",
    "codecs": "codecs --rows 500000",
    "fbgemm": "trainer fbgemm",
    "products": "trainer products",
    "tables": "trainer tables",
    "feed": "trainer feed",
    "hosts": "hosts",
    "scaling": "scaling --plot docs/scaling.png",
    "full": "full",
    "daily": "daily --predict-rows 300000",
    "nights": "nights",
    "serving": "serving",
    "serve": "serve",
    "defaults": "defaults /defaults",
    "accuracy": "accuracy /kaggle-train.tsv /kaggle-valid.tsv /kaggle-test.tsv",
    "frappe": "frappe /frappe-train.csv /frappe-valid.csv /frappe-test.csv",
    "models-frappe": "models frappe /frappe-train.csv /frappe-valid.csv /frappe-test.csv",
    "models-census": "models census /census-train.csv /census-valid.csv /census-test.csv",
    "models-history": "models history",
    "models-movielens": "models movielens /ml-100k/enriched",
    "tuning": "tuning /kaggle-train.tsv /kaggle-valid.tsv /kaggle-test.tsv",
    "ranking": "ranking /kaggle-train.tsv /kaggle-valid.tsv /kaggle-test.tsv",
    "beauty": "retrieval accuracy /beauty.csv",
    "ml-1m": "retrieval accuracy /ml-1m.csv covisit sasrec",
    "rectools": "retrieval speed /ml-1m.csv",
    "index": "retrieval index",
    "word2vec": "word2vec --corpus /news.txt --pairs /EN-WS-353-ALL.txt --analogies /questions-words.txt",
}

# The page gives these in a sentence or a plot, so their tables are only printed.
QUOTED = {
    "days",
    "movielens",
    "hosts",
    "scaling",
    "full",
    "frappe",
    "models-history",
    "models-movielens",
    "tuning",
    "rectools",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("blocks", nargs="*", default=list(BLOCKS), help=f"of: {', '.join(BLOCKS)}")
    parser.add_argument("--real", type=Path, default=Path("out/real-data"), help="the folder of real data")
    flags = parser.parse_args()
    for name in flags.blocks:
        module, *words = (flags.real / word[1:] if word[0] == "/" else word for word in BLOCKS[name].split())
        if absent := [word for word in words if isinstance(word, Path) and not word.exists()]:
            print(f"{name} is left as it was: there is no {absent[0]}.")
            continue
        command = [sys.executable, "-m", f"benchmarks.{module}", *words]
        tables = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
        print(tables, flush=True)
        if name in QUOTED:
            print(f"Check what {PAGE} says of `{name}` against that.")
            continue
        before, _, after = re.split(rf"(?s)(<!-- {name} -->.*?<!-- end -->)", PAGE.read_text())
        PAGE.write_text(f"{before}<!-- {name} -->\n{tables}\n\n<!-- end -->{after}")


main()
