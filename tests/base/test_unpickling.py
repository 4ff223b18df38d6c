"""A resume reads data, and runs no code that a checkpoint names."""

import pickle
from pathlib import Path

import pytest
from helpers import assert_identical, run, toy

OPTIMIZER = """
import collections, fractions
import numpy as np
from toy_task import *

class Tick:
    count = 0

class Keeping(torch.optim.SGD):
    def step(self):
        super().step()
        state = self.state[self.param_groups[0]["params"][0]]
        state.setdefault("kept", {kept})

def build_optimizer(model, cfg):
    return Keeping(model.parameters(), cfg.lr)
"""


def keeping(folder, kept, more=""):
    (folder / "keeping.py").write_text(OPTIMIZER.format(kept=kept) + more)
    return ["--task", folder / "keeping.py", "--out", folder / "run"]


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_an_index_that_names_code_is_passed_over(tmp_path):
    run(*toy(tmp_path / "run", "--stop-at 3 --checkpoint-every 1"))
    newest = tmp_path / "run/checkpoints/step-00000003"
    (newest / "checksums.json").unlink()
    (newest / ".metadata").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    [warning] = run(*toy(tmp_path / "run"))["warnings"]
    assert "it would run pathlib" in warning and not (tmp_path / "ran").exists()
    run(*toy(tmp_path / "whole"))
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_containers_arrays_and_the_tasks_own_classes_resume(tmp_path, capsys):
    kept = "collections.deque([np.ones(2), np.float32(1), {1}, range(3), b'a', 1j, collections.Counter('ab'), Tick(), "
    kept += "np.random.default_rng(0), torch.Generator(), torch.optim.Adam([torch.ones(1)]), "
    flags = keeping(tmp_path, kept + "collections.defaultdict(list), torch.ones(2).bfloat16(), torch.float16])")
    run(*flags, "--stop-at 3")
    assert not run(*flags)["warnings"] and "resuming" in capsys.readouterr().out


@pytest.mark.parametrize("kept", ["'text'", "[np.arange(3)]", "collections.deque([1], maxlen=2)"])
def test_a_weights_state_comes_back_as_it_was(tmp_path, kept):
    flags = keeping(tmp_path, f"{kept})\n        assert repr(state['kept']) == repr({kept}")
    run(*flags, "--stop-at 3")
    assert run(*flags)["status"] == "finished"


def test_a_librarys_object_is_named_and_the_advice_lets_it_through(tmp_path):
    flags = keeping(tmp_path, "fractions.Fraction(1, 3)")
    run(*flags, "--stop-at 3")
    with pytest.raises(ValueError, match=r"would run fractions\.Fraction.*add_safe_globals.*--allow-edits"):
        run(*flags)
    keeping(tmp_path, "fractions.Fraction(1, 3)", "torch.serialization.add_safe_globals([fractions.Fraction])")
    assert run(*flags, "--allow-edits")["status"] == "finished"
