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
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.jobs.cli import run_guarded
from ctrmill.train.data import oneflow_parts, parts
from ctrmill.train.data.fields import Fields
from ctrmill.train.engine import runtime
from ctrmill.train.engine.state import Entry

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
        loss, auc = entry["valid"]["logloss"], entry["valid"]["auc"]
        print(step, "eval_loss", loss, "eval_auc", "nan" if auc is None else auc, file=out, flush=True)


def _survey(flags: argparse.Namespace, schema: Schema) -> list[oneflow_parts.OneFlowFolder]:
    """The training parts, and then those for evaluation, if any."""
    digits = flags.train_part_name_suffix_length
    folders = [oneflow_parts.survey(flags.train_data_dir, flags.train_data_part_num, digits, schema)]
    if flags.eval_data_dir and flags.eval_interval > 0 and flags.eval_batchs > 0:
        if flags.eval_data_part_num is None:
            raise UsageError("--eval_data_dir needs --eval_data_part_num.")
        digits = digits if flags.eval_part_name_suffix_length is None else flags.eval_part_name_suffix_length
        rows = flags.eval_batchs * flags.batch_size
        folders.append(oneflow_parts.survey(flags.eval_data_dir, flags.eval_data_part_num, digits, schema, rows))
    needed = {
        "wide_vocab_size": max(folder.wide_size for folder in folders),
        "deep_vocab_size": max(folder.deep_size for folder in folders),
    }
    if short := [f"--{flag} {size}" for flag, size in needed.items() if size > getattr(flags, flag)]:
        raise DataError(f"The parts hold ids beyond the stated vocabulary. They need at least {' and '.join(short)}.")
    return folders


def _train(flags: argparse.Namespace) -> None:
    runtime.start()
    from ctrmill.train.devices.hosts import in_cluster
    from ctrmill.train.devices.towers import Towers
    from ctrmill.train.engine.loop import Loop
    from ctrmill.train.engine.network import Network
    from ctrmill.train.inference.scorer import Scorer
    from ctrmill.train.models import registry

    settings = registry.check_settings(
        {
            "architecture": "wide-deep",
            "embedding_dim": flags.deep_embedding_vec_size,
            "init_range": 0.05,
            "hidden_units": [flags.hidden_size] * flags.hidden_units_num,
            "dropout": flags.deep_dropout_rate,
            "batch_size": flags.batch_size,
            "learning_rate": flags.learning_rate,
            "log_every": flags.loss_print_every_n_iter,
            "validate_every": flags.eval_interval if flags.eval_interval > 0 else flags.max_iter + 1,
        }
    )
    schema = oneflow_parts.schema(flags.num_dense_fields, flags.num_wide_sparse_fields, flags.num_deep_sparse_fields)
    sizes = {name: flags.wide_vocab_size if name in schema.crosses else flags.deep_vocab_size for name in schema.sparse}
    fields = Fields(
        schema=schema, ids=max(sizes.values(), default=0), ranges={name: ((0, size),) for name, size in sizes.items()}
    )
    towers = Towers(None if in_cluster() else flags.gpu_num, cluster=True)
    train, *valid = _survey(flags, schema)
    with towers.failures():
        rows = [part.rows for each in (train, *valid) for part in each.parts]
        towers.hosts.agree(flags=(settings, fields, flags.max_iter), data=rows)
        build = partial(registry.build, settings, fields)
        network = Network(build, towers, shard=True, announce=True, epoch_rows=parts.count_rows(train.parts))
        network.randomise()
        network.copy_weights_from_chief()
        validate = partial(Scorer(network).metrics, valid[0].parts if valid else ())
        loop = Loop(network, train.parts, validate, max_steps=flags.max_iter)
        if towers.hosts.chief:
            # While a progress bar shows, whatever is printed goes to its terminal, and not to a file or a pipe.
            loop.write = partial(_print, flags, None if sys.stdout.isatty() else sys.stdout)
        loop.run()


def main(arguments: Sequence[str] | None = None) -> None:
    terminal.log.setLevel(logging.INFO)
    run_guarded(partial(_train, _parse(arguments)))


if __name__ == "__main__":
    main()
