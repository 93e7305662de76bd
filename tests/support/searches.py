"""Generated searches: lists of 1 to 12 results, whose grades follow `x` and the query's own ease."""

import numpy as np
import pandas as pd

RECIPE = {"labels": ["click"], "targets": ["grade"], "group": "query", "keys": ["row"], "weight": "w"}
RECIPE |= {"numbers": [{"fields": ["x"]}], "categories": [{"fields": ["site"]}], "min_count": 1}


def searches(count, seed=0, scattered=True):
    """A frame of `count` queries, of which each lasts an hour. About one row in 30 has no query."""
    random = np.random.default_rng(seed)
    query = np.repeat(np.arange(count), random.integers(1, 13, count))
    x = random.normal(size=len(query)).round(1)
    grade = (x + random.normal(size=count)[query] + random.normal(0, 0.5, len(query))).clip(0, 3).astype(int)
    rows = pd.DataFrame(
        {"query": [f"q{seed}-{each}" for each in query], "x": x, "grade": grade, "click": 1 * (grade > 0)}
    )
    rows["site"], rows["w"] = random.choice(list("abc"), len(rows)), random.integers(1, 4, count)[query]
    rows["time"] = 1_700_000_000 + 600 * query + random.integers(0, 3600, len(rows))
    rows.loc[random.random(len(rows)) < 1 / 30, "query"] = ""
    rows = rows.sample(frac=1, random_state=seed) if scattered else rows
    return rows.assign(row=np.arange(len(rows))).reset_index(drop=True)


def saved(rows, path):
    rows.to_csv(path, index=False)
    return path
