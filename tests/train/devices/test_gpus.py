"""What is said on a machine whose GPU TensorFlow cannot use. A script stands in for the driver's `nvidia-smi`."""

import os

import pytest
import tensorflow as tf

pytestmark = pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="TensorFlow has a GPU here")


@pytest.mark.parametrize(
    ("listed", "hidden", "cause"),
    [
        ("GPU 0: NVIDIA H100 (UUID: GPU-1)", None, "pip install '.[gpu]'"),
        ("GPU 0: NVIDIA H100 (UUID: GPU-1)", "", "unset CUDA_VISIBLE_DEVICES"),
        ("Failed to initialize NVML: version mismatch", None, "The NVIDIA driver does not work: Failed to initialize"),
    ],
)
def test_an_unusable_gpu_is_a_warning_or_an_error_with_its_cause(
    cli, data, tmp_path, monkeypatch, listed, hidden, cause
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listed}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if hidden is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    command = "fit", data.path, "--out", tmp_path / "run", "--overwrite", "--model", "lr", "--max-steps", 0, "--json"
    warned, refused, quiet = (cli(*command, "--device", device) for device in ("auto", "gpu", "cpu"))
    assert (warned.json["devices"], cause in warned.err, "Training on CPU:0" in warned.err) == (["CPU:0"], True, True)
    assert (refused.code, cause in refused.err) == (2, True)
    assert (quiet.code, "GPU" in quiet.err) == (0, False)
