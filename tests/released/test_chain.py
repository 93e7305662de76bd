"""The state, journal, runs and nightly job that `keep_chain.py` wrote with earlier releases give the same answers."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released.keep_chain import answers


@pytest.mark.slow
@pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("chain-*.zip")), ids=lambda path: path.stem)
def test_they_score_recommend_resume_and_go_on_as_they_did(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert answers(tmp_path) == {name: pytest.approx(own, abs=2e-4) for name, own in expected.items()}
