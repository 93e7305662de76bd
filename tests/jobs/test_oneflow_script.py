"""The stand-in for OneFlow's script, on a bare folder of parts."""

import re
from dataclasses import replace

import pytest

from ctrmill.formats.records import parts
from ctrmill.jobs.wdl_train_eval import main
from ctrmill.train.data import oneflow_parts
from tests.support.rows import rows

SCHEMA = oneflow_parts.schema(13, 2, 26)


@pytest.fixture
def script(tmp_path, cli, capsys):
    schema = replace(SCHEMA, features=replace(SCHEMA.features, int32=True))
    for name, seed in (("train/part-0", 0), ("train/part-1", 1), ("val/part-000", 2)):
        batch = rows(400, seed, schema)
        batch.sparse[0, [25, 27]] = 519, 559  # the largest ids that these fields can have
        parts.write_part(str(tmp_path), name, [batch], schema, "ofrecord")

    def run(flags):
        folders = ["--train_data_dir", f"{tmp_path}/train", "--eval_data_dir", f"{tmp_path}/val"]
        common = "--train_data_part_num 2 --eval_data_part_num 1 --eval_part_name_suffix_length 3 --batch_size 100"
        main([*folders, *f"{common} --hidden_units_num 1 --hidden_size 16 --gpu_num_per_node 2 {flags}".split()])
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.slow
def test_it_trains_and_prints_the_same_lines(script):
    lines = script(
        "--wide_vocab_size 560 --deep_vocab_size 520 --learning_rate 0.01 --max_iter 25 "
        "--loss_print_every_n_iter 10 --eval_interval 20 --eval_batchs 3"
    )
    assert len(lines) == 3
    for step, line in zip((10, 20), lines, strict=False):
        assert re.fullmatch(rf"{step} time \d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{{6}} loss 0\.\d+", line)
    assert float(re.fullmatch(r"20 eval_loss 0\.\d+ eval_auc (0\.\d+)", lines[2])[1]) > 0.7


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--wide_vocab_size 559 --deep_vocab_size 100", 3, "--wide_vocab_size 560 and --deep_vocab_size 520"),
        ("--num_dense_fields 12", 3, "part-0, record 1: 'dense_fields' must hold 12 values"),
        ("--train_data_part_num 3", 2, "train/part-2 does not exist"),
    ],
)
def test_parts_that_do_not_fit_the_flags_are_refused(script, capsys, flags, code, message):
    with pytest.raises(SystemExit) as stop:
        script(flags)
    assert stop.value.code == code
    assert message in capsys.readouterr().err
