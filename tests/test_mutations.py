"""The tests can fail: each classic fault, planted in a copy of train.py, is caught."""

import re
import shutil
import sys

import pytest
from helpers import ROOT, execute

FAULTS = {
    "the loss is normalized by rows, not by targets": (
        "averaged_over / (count or 1)",
        'averaged_over / totals["_rows"][0]',
        "test_step.py::test_any_cut_gives_the_gradient_of_the_whole_batch",
    ),
    "the noise does not go on after a resume": (
        '    reseed(run.device, cfg.seed, "train", progress.step, cfg.rank)\n',
        '    reseed(run.device, cfg.seed, "train", progress.step - vars(run).setdefault("first", progress.step))\n',
        "test_resume.py::test_a_resume_is_bit_identical",
    ),
    "evaluation drops the short last batch": (
        "range(0, len(rows), run.cfg.batch_size)",
        "range(0, max(len(rows) - run.cfg.batch_size + 1, 1), run.cfg.batch_size)",
        "test_evaluation.py::test_final_scores_count_each_row_once",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(tmp_path, fault):
    right, wrong, test = FAULTS[fault]
    source = (ROOT / "train.py").read_text()
    assert source.count(right) == 1
    (tmp_path / "train.py").write_text(source.replace(right, wrong))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for folder in ("tests", "extras", "trueloop"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    result = execute([sys.executable, "-m", "pytest", "-x", "-q", f"tests/{test}"], cwd=tmp_path)
    assert "1 failed" in result.stdout and re.search("^E +(assert|AssertionError)", result.stdout, re.M), result.stdout
