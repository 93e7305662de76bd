"""Real OneFlow reads `criteo-wdl` parts, and must get the values that the same rows have as text. See `make oneflow`.

It runs in OneFlow's own environment, which has no ctrmill. Its arguments are an OFRecord store and a text store.
"""

import sys
from pathlib import Path

import numpy as np
import oneflow as flow

# Each feature's type, and its columns in a line of text.
FEATURES = {
    "dense_fields": (flow.float32, slice(0, 13)),
    "deep_sparse_fields": (flow.int32, slice(13, 39)),
    "wide_sparse_fields": (flow.int32, slice(39, 41)),
    "labels": (flow.int32, slice(41, 42)),
}


def latest(store: str) -> Path:
    return Path(store, Path(store, "tags", "latest").read_text().strip())


def check(records: Path, text: Path) -> None:
    lines = [line for part in sorted(text.iterdir()) for line in part.read_text().replace("\t", ",").splitlines()]
    expected = np.loadtxt(lines, delimiter=",")
    names = [part.name for part in records.iterdir()]
    reader = flow.nn.OFRecordReader(
        str(records),
        batch_size=len(expected),
        data_part_num=len(names),
        part_name_suffix_length=min(map(len, names)) - len("part-"),
        random_shuffle=False,
        shuffle_after_epoch=False,
    )
    batch = reader()
    for name, (kind, columns) in FEATURES.items():
        found = flow.nn.OFRecordRawDecoder(name, shape=(columns.stop - columns.start,), dtype=kind)(batch).numpy()
        np.testing.assert_array_equal(found, expected[:, columns].astype(found.dtype), err_msg=name)
    print(f"{records.name}: OneFlow {flow.__version__} read {len(expected):,} rows in {len(names)} parts, all equal")


if __name__ == "__main__":
    for split in ("train", "valid", "test"):
        check(latest(sys.argv[1]) / split, latest(sys.argv[2]) / split)
