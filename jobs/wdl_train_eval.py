"""Stands in for OneFlow's wdl_train_eval.py: the same flags and log lines, on ctrmill's trainer."""

import argparse
import logging
import sys
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import TextIO

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.jobs.cli import run_guarded
from ctrmill.train.data import oneflow_parts
from ctrmill.train.data.shape import Shape
from ctrmill.train.engine import runtime
from ctrmill.train.runs.journal import Entry

_DEFAULTS = {
    "train_part_name_suffix_length": -1,
    "eval_batchs": 20,
    "eval_interval": 1000,
    "batch_size": 16384,
    "learning_rate": 0.001,
    "wide_vocab_size": 3_200_000,
    "deep_vocab_size": 3_200_000,
    "deep_embedding_vec_size": 16,
    "deep_dropout_rate": 0.5,
    "num_dense_fields": 13,
    "num_wide_sparse_fields": 2,
    "num_deep_sparse_fields": 26,
    "max_iter": 30_000,
    "loss_print_every_n_iter": 100,
    "hidden_units_num": 7,
    "hidden_size": 1024,
}


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for split in ("train", "eval"):
        parser.add_argument(f"--{split}_data_dir", required=split == "train")
        parser.add_argument(f"--{split}_data_part_num", type=int, required=split == "train")
    parser.add_argument("--eval_part_name_suffix_length", type=int, help="default: the train value")
    parser.add_argument("--gpu_num", "--gpu_num_per_node", type=int, default=8, help="towers on this host; default: 8")
    for name, default in _DEFAULTS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
    return parser.parse_args(arguments)


def _print(flags: argparse.Namespace, out: TextIO | None, entry: Entry) -> None:
    step = entry["step"]
    if "loss" in entry and step % flags.loss_print_every_n_iter == 0:
        print(step, "time", datetime.now().isoformat(" ", "microseconds"), "loss", entry["loss"], file=out, flush=True)
    if "valid" in entry and step and step % flags.eval_interval == 0:
        auc = entry["valid"]["auc"]
        print(
            step,
            "eval_loss",
            entry["valid"]["logloss"],
            "eval_auc",
            "nan" if auc is None else auc,
            file=out,
            flush=True,
        )


def _survey(flags: argparse.Namespace, shape: Shape) -> list[oneflow_parts.Folder]:
    """The training parts, and then those for evaluation, if any."""
    digits = flags.train_part_name_suffix_length
    folders = [oneflow_parts.survey(flags.train_data_dir, flags.train_data_part_num, digits, shape.schema)]
    if flags.eval_data_dir and flags.eval_interval > 0 and flags.eval_batchs > 0:
        if flags.eval_data_part_num is None:
            raise UsageError("--eval_data_dir needs --eval_data_part_num.")
        digits = digits if flags.eval_part_name_suffix_length is None else flags.eval_part_name_suffix_length
        rows = flags.eval_batchs * flags.batch_size
        folders.append(oneflow_parts.survey(flags.eval_data_dir, flags.eval_data_part_num, digits, shape.schema, rows))
    needed = {
        "wide_vocab_size": max(folder.wide_size for folder in folders),
        "deep_vocab_size": max(folder.deep_size for folder in folders),
    }
    if short := [f"--{flag} {size}" for flag, size in needed.items() if size > getattr(flags, flag)]:
        raise DataError(f"The parts hold ids beyond the stated vocabulary. They need at least {' and '.join(short)}.")
    return folders


def _train(flags: argparse.Namespace) -> None:
    runtime.start()
    from ctrmill.train import models
    from ctrmill.train.engine.loop import Loop
    from ctrmill.train.engine.network import Network
    from ctrmill.train.engine.towers import Towers, in_cluster

    settings = models.check_settings(
        {
            "architecture": "wide-deep",
            "width": flags.deep_embedding_vec_size,
            "spread": 0.05,
            "hidden": [flags.hidden_size] * flags.hidden_units_num,
            "dropout": flags.deep_dropout_rate,
            "batch_size": flags.batch_size,
            "rate": flags.learning_rate,
            "log_every": flags.loss_print_every_n_iter,
            "validate_every": flags.eval_interval if flags.eval_interval > 0 else flags.max_iter + 1,
        }
    )
    shape = Shape(
        schema=oneflow_parts.schema(flags.num_dense_fields, flags.num_wide_sparse_fields, flags.num_deep_sparse_fields),
        ranges=((0, flags.deep_vocab_size),),
        table_rows={"wide": flags.wide_vocab_size},
    )
    towers = Towers(None if in_cluster() else flags.gpu_num, cluster=True)
    train, *valid = _survey(flags, shape)
    with towers.failures():
        network = Network(partial(models.build, settings, shape), towers, shard=True, announce=True)
        towers.agree(settings, shape, flags.max_iter, [part.rows for each in (train, *valid) for part in each.parts])
        network.randomise()
        loop = Loop(network, train.parts, valid[0].parts if valid else (), max_steps=flags.max_iter)
        if towers.chief:
            # While a progress bar shows, whatever is printed goes to its terminal, and not to a file or a pipe.
            loop.write = partial(_print, flags, None if sys.stdout.isatty() else sys.stdout)
        loop.run()


def main(arguments: Sequence[str] | None = None) -> None:
    terminal.log.setLevel(logging.INFO)
    run_guarded(partial(_train, _parse(arguments)))


if __name__ == "__main__":
    main()
