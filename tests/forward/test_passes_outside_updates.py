"""A pass that belongs to no update leaves nothing behind in DDP or FSDP."""

import pytest
from devices import variant
from helpers import assert_close, launch_many, run, toy, weights

from trueloop.forward import additivity

ODD_PASSES = """
from torch.distributed.fsdp import FSDPModule

class Block(nn.Linear):
    def forward(self, x):
        assert len(x) != 2, "the check for sums tries two rows"
        return nn.functional.linear(x, self.weight, self.bias)

def build_model(cfg, meta):
    if str(cfg.out).endswith("older") and hasattr(FSDPModule, "reset_iter_state"):
        del FSDPModule.reset_iter_state
    model = toy_task.build_model(cfg, meta)
    model.blocks[1].__class__ = Block
    return model

def preview(model, batch, totals, cfg, meta):
    if cfg.parallel == "fsdp":
        return {}
    with torch.enable_grad():
        (model(batch[1]).sum() + model.unused.sum()).backward()
    assert model.unused.grad.eq(1).all()
    return {}
"""


def test_an_error_in_a_check_and_a_backward_pass_in_a_preview_change_nothing(tmp_path):
    flags = "--rows 16 --held-out 8 --steps 3 --eval-every 1 --odd-parameters"
    run(*toy(tmp_path / "plain", flags))
    task = [*variant(tmp_path, ODD_PASSES)[:2], flags]
    layouts = {"ddp": "ddp", "fsdp": "fsdp", "older": "fsdp"}
    launch_many(2, [[*task, "--parallel", layout, "--out", tmp_path / name] for name, layout in layouts.items()])
    for name in layouts:
        assert_close(weights(tmp_path / name), weights(tmp_path / "plain"), 1e-6)


@pytest.mark.parametrize(("patience", "times"), [(0, 1), (600, 0)])
def test_a_slow_check_for_sums_says_what_it_does(tmp_path, capsys, monkeypatch, patience, times):
    monkeypatch.setattr(additivity, "PATIENCE", patience)
    run(*toy(tmp_path, "--steps 1"))
    assert "".join(capsys.readouterr()).count("still checking") == times
