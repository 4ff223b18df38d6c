"""The tests can fail: each classic fault, planted in a copy of the tree, is caught."""

import re
import shutil
import sys

import pytest
from helpers import ROOT, execute

FAULTS = {
    "the loss is normalized by rows, not by targets": (
        "train.py",
        "totals.mean_count())",
        "totals.rows)",
        "forward/test_step.py::test_any_cut_gives_the_gradient_of_the_whole_batch",
    ),
    "the noise does not go on after a resume": (
        "trueloop/forward/module.py",
        '"train", *piece.noise)',
        '"train", part.step - vars(self).setdefault("first", part.step))',
        "storage/test_resume.py::test_a_resume_is_bit_identical",
    ),
    "evaluation drops the short last batch": (
        "trueloop/loading/batches.py",
        "range(0, len(numbers), size)",
        "range(0, max(len(numbers) - size + 1, 1), size)",
        "loading/test_evaluation.py::test_final_scores_count_each_row_once",
    ),
    "the writer gets the live tensors, not a copy": (
        "trueloop/storage/saver.py",
        "folder, self.snapshot,",
        "folder, entries,",
        "storage/test_resume.py::test_a_background_save_holds_the_state_of_its_own_step",
    ),
    "the weights are written in place": (
        "trueloop/storage/weights.py",
        'with checksums.replacing_sealed(folder / f"{stem}.safetensors") as draft:',
        'if (draft := folder / f"{stem}.safetensors", folder.mkdir(exist_ok=True), draft.write_bytes(b"")):',
        "storage/test_resume.py::test_a_full_disk_names_the_path_and_loses_nothing",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(tmp_path, fault):
    file, right, wrong, test = FAULTS[fault]
    for name in ("train.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    for folder in ("tests", "trueloop"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", "format-*"))
    source = (ROOT / file).read_text()
    assert source.count(right) == 1
    (tmp_path / file).write_text(source.replace(right, wrong))
    result = execute([sys.executable, "-m", "pytest", "-x", "-q", f"tests/{test}"], cwd=tmp_path)
    assert "1 failed" in result.stdout and re.search("^E +(assert|AssertionError)", result.stdout, re.M), result.stdout
