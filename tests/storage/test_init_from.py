import pytest
import torch
from helpers import assert_close, run, toy, weights
from safetensors.torch import save_file
from torch import nn
from toy_task import Model

import train
from trueloop.forward.fitting import load_exactly
from trueloop.storage import init_from


def load(model, path):
    load_exactly(model, train.strip_module_prefix(init_from.weights_for(model, path), model))


def oddly_named():
    return nn.ModuleDict({"module": nn.ModuleDict({"submodule": nn.Linear(2, 2), "model": nn.Linear(2, 2)})})


@pytest.mark.parametrize("make", [Model, oddly_named])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("nest", [None, "model", "MODEL", "model_state", "state_dict"])
def test_prefixes_and_nesting(tmp_path, make, prefix, nest):
    theirs, ours = make().state_dict(), make()
    saved = {prefix + name: tensor for name, tensor in theirs.items()}
    torch.save({nest: saved, "epoch": 3} if nest else saved, tmp_path / "theirs.pt")
    load(ours, tmp_path / "theirs.pt")
    assert_close(ours.state_dict(), theirs, 0)


def test_a_tied_weight_may_stand_under_one_name(tmp_path):
    theirs, ours = Model(odd_parameters=True), Model(odd_parameters=True)
    save_file(dict(theirs.named_parameters()), tmp_path / "theirs.safetensors")
    load(ours, tmp_path / "theirs.safetensors")
    assert_close(ours.state_dict(), theirs.state_dict(), 0)


def test_from_a_run_folder_which_a_resume_no_longer_needs(tmp_path):
    run(*toy(tmp_path / "first"))
    flags = toy(tmp_path / "second", "--seed 5 --init-from", tmp_path / "first")
    run(*flags, "--stop-at 0")
    assert_close(weights(tmp_path / "second", "best"), weights(tmp_path / "first", "best"), 0)
    (tmp_path / "first").rename(tmp_path / "gone")
    assert run(*flags)["status"] == "finished"


def test_misfits_are_named(tmp_path):
    theirs = Model().state_dict() | {"last.bias": torch.zeros(3), "spare": torch.zeros(1)}
    del theirs["first.bias"]
    torch.save(theirs, tmp_path / "theirs.pt")
    with pytest.raises(ValueError, match=r"first.bias is missing there.*last.bias is \[3\] there and \[50\].*spare"):
        load(Model(), tmp_path / "theirs.pt")


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


def test_pickled_code_does_not_run(tmp_path):
    torch.save({"model": Model().state_dict(), "hook": TouchesAFile(tmp_path / "ran")}, tmp_path / "theirs.pt")
    with pytest.raises(ValueError, match="objects other than tensors"):
        load(Model(), tmp_path / "theirs.pt")
    assert not (tmp_path / "ran").exists()
