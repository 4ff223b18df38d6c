"""What older versions of torch and Accelerate got wrong. `make test-floors` runs it on the oldest that are allowed."""

import tomllib

import reference
from helpers import ROOT, assert_close, batches_of, launch_many, toy, weights


def test_fsdp_on_two_processes_gives_plain_sgds_weights(tmp_path):
    """Without clipping or Adam, which would hide a gradient that is too large by a factor."""
    expected, _ = reference.sgd(batches_of(tmp_path / "rows"))
    flags = toy(tmp_path / "fsdp", "--parallel fsdp --micro-batch-size 2")
    launch_many(2, [[*flags, "--stop-at 3"], flags])
    assert_close(weights(tmp_path / "fsdp"), expected, 1e-6)


def test_both_lists_of_requirements_have_the_same_floors():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["dependencies"] == (ROOT / "requirements.txt").read_text().split()
