"""Models that are not plain train, resume and average as under a plain torch loop."""

import copy
import random
import textwrap
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import odd_task
import pytest
import torch
from helpers import assert_close, curve, history, run, weights
from torch.utils.data import default_collate

from trueloop.forward.unlisted import UNLISTED
from trueloop.loading.rows import Permutation
from trueloop.storage import weights as weight_files

ODD = Path(odd_task.__file__)


def plain_loop(parts, optimizer_name):
    """The weights and their EMA, by torch.optim. It shares no code with trueloop."""
    cfg = SimpleNamespace(parts=parts, nan_row=True)
    rows, model = odd_task.load_data(cfg)[0]["train"], odd_task.build_model(cfg, {})
    modes = {module: module.training for module in model.modules()}
    with torch.no_grad():
        model.eval()(torch.zeros(2, odd_task.WIDTH))  # shapes the lazy parts
    for module, training in modes.items():
        module.training = training
    groups = [{"params": [weight], "weight_decay": 0.1 * (weight.ndim > 1)} for weight in model.parameters()]
    if optimizer_name == "sgd":
        optimizer = torch.optim.SGD(groups, 0.02, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(groups, 0.02, betas=(0.9, 0.99))
    average, updates = copy.deepcopy(model.state_dict()), 0
    for epoch in range(2):
        for batch in np.random.default_rng([0, epoch]).permutation(24).reshape(3, 8):
            if 5 in batch:  # the row with a NaN, whose update must leave no trace
                continue
            optimizer.zero_grad()
            (odd_task.run_batch(model, default_collate([rows[row] for row in batch]), cfg)["loss"][0] / 8).backward()
            for weight in model.parameters():
                weight.grad = None if weight.grad is None else weight.grad.to_dense()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            updates += 1
            decay = min(0.5, (1 + updates) / (10 + updates))
            for name, value in model.state_dict().items():
                continuous = torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())
                averaged = continuous and not value.is_sparse
                average[name] = decay * average[name] + (1 - decay) * value if averaged else copy.deepcopy(value)
    return model.state_dict(), average


def saved(out, stem="model"):
    found = weight_files.read(out / "final" / f"{stem}.safetensors")
    return {name: value for name, value in found.items() if name != UNLISTED}


def drawn(seed):
    """Every part comes first in one model, and three more join it at random."""
    names = list(odd_task.PARTS)
    return [names[seed], *random.Random(seed).sample(names, 3)]


@pytest.mark.parametrize("seed", range(len(odd_task.PARTS)))
def test_training_a_resume_and_the_ema(tmp_path, seed):
    parts, optimizer = drawn(seed), ["adamw", "sgd"][seed % 2]
    flags = ["--task", ODD, "--optimizer", optimizer, "--parts", *parts, "--out"]
    result = run(*flags, tmp_path / "whole")
    expected, average = plain_loop(parts, optimizer)
    assert result["train/skipped"] == 2
    assert_close(saved(tmp_path / "whole"), expected, 2e-5)
    assert_close(saved(tmp_path / "whole", "ema"), average, 2e-5)

    run(*flags, tmp_path / "broken", "--stop-at 3")
    run(*flags, tmp_path / "broken")
    for stem in ("model", "ema"):
        assert_close(saved(tmp_path / "broken", stem), saved(tmp_path / "whole", stem), 0)
    assert history(tmp_path / "broken") == history(tmp_path / "whole")

    assert run("--evaluate --out", tmp_path / "whole")["val/loss"] == result["val/loss"]
    run(*flags, tmp_path / "next", "--stop-at 0 --init-from", tmp_path / "whole")
    assert curve(tmp_path / "next", "val/loss")[0] == result["val/loss"]


def test_muon_takes_all_parts_too(tmp_path):
    run("--task", ODD, "--optimizer muon --steps 12 --nan-row false --out", tmp_path, "--parts", *odd_task.PARTS)
    assert all(np.isfinite(value) for *_, value in history(tmp_path))


def with_code(folder, source, *flags):
    (folder / "task.py").write_text("import odd_task\nfrom odd_task import *\n" + textwrap.dedent(source))
    return run("--task", folder / "task.py", "--nan-row false --out", folder / "run", *flags)


def test_a_model_that_comes_in_eval_mode_trains_but_for_its_frozen_parts(tmp_path):
    with_code(
        tmp_path, "def build_model(cfg, meta): return odd_task.build_model(cfg, meta).eval()", "--parts frozen wrapped"
    )
    tracked = [int(value) for name, value in sorted(weights(tmp_path / "run").items()) if "num_batches" in name]
    assert tracked[0] == 0 and tracked[1] >= 6


UNFREEZING = """
def build_model(cfg, meta):
    model = odd_task.build_model(cfg, meta)
    model[0].requires_grad_(cfg.seed == 1)
    return model

def run_batch(model, batch, cfg):
    model[0].requires_grad_(cfg.step >= 3)
    return odd_task.run_batch(model, batch, cfg)
"""


def test_weights_that_are_unfrozen_in_mid_run_train_like_the_rest(tmp_path):
    with_code(tmp_path, UNFREEZING, "--optimizer sgd --momentum 0 --weight-decay 0 --clip-norm 0")
    cfg = SimpleNamespace(parts=[], nan_row=False)
    rows, model = odd_task.load_data(cfg)[0]["train"], odd_task.build_model(cfg, {})
    for epoch in range(2):
        optimizer = torch.optim.SGD(model[0 if epoch else 1 :].parameters(), 0.02)
        for batch in np.random.default_rng([0, epoch]).permutation(24).reshape(3, 8):
            model.zero_grad()
            (odd_task.run_batch(model, default_collate([rows[row] for row in batch]), cfg)["loss"][0] / 8).backward()
            optimizer.step()
    assert_close(weights(tmp_path / "run"), model.state_dict(), 1e-6)


def test_where_they_would_not_be_exchanged_they_are_refused_and_the_advice_works(tmp_path):
    with pytest.raises(ValueError, match="leave it trainable there"):
        with_code(tmp_path, UNFREEZING, "--strategy local-sgd")
    assert with_code(tmp_path, UNFREEZING, "--strategy local-sgd --seed 1 --restart")["status"] == "finished"


@pytest.mark.parametrize("kind", ["bfloat16", "half"])
def test_16_bit_weights_are_trained_in_32(tmp_path, kind):
    source = f"""
    def build_model(cfg, meta): return odd_task.build_model(cfg, meta).{kind}()
    def run_batch(model, batch, cfg): return odd_task.run_batch(model, [batch[0].{kind}(), batch[1]], cfg)
    """
    flags = "--lr 2e-4 --steps 150 --eval-every 150 --ema-decay 0"
    narrow = with_code(tmp_path, source, flags)
    assert narrow["warnings"] == [] and weights(tmp_path / "run")["0.weight"].dtype == torch.float32
    assert run("--evaluate --out", tmp_path / "run")["val/loss"] == narrow["val/loss"]
    full = with_code(tmp_path, "", flags, "--restart")
    assert narrow["val/loss"] == pytest.approx(full["val/loss"], rel=0.02)
    assert full["val/loss"] < 0.95 * curve(tmp_path / "run", "val/loss")[0]


@pytest.mark.parametrize("version", ["nn.utils.parametrizations", "nn.utils"])
def test_the_ema_of_a_spectral_norm_has_a_largest_singular_value_of_1(tmp_path, version):
    source = f"""
    def build_model(cfg, meta):
        return nn.Sequential(*({version}.spectral_norm(nn.Linear(4, 4)) for _ in range(3)), nn.Linear(4, 1))
    """
    with_code(tmp_path, source, "--steps 40 --lr 0.3 --ema-decay 0.99 --eval-every 40")
    namespace = {"nn": torch.nn}
    exec(textwrap.dedent(source), namespace)
    model = namespace["build_model"](None, None).eval()
    model.load_state_dict(weights(tmp_path / "run", name="ema"))
    model(torch.zeros(1, 4))
    assert [torch.linalg.matrix_norm(layer.weight, 2).item() for layer in model[:3]] == pytest.approx([1] * 3, abs=0.01)


WITH_MODES = """
class Shifting(torch.optim.SGD):
    "As a schedule-free optimizer, it keeps other weights for evaluation, and its way back rounds."
    ready = False
    def move(self, amount, ready):
        for weight in self.param_groups[0]["params"] if self.ready != ready and self.state else ():
            weight.data += amount
        self.ready = ready
    def train(self): self.move(-0.3, True)
    def eval(self): self.move(0.3, False)
    def step(self):
        assert self.ready
        super().step()

def build_optimizer(model, cfg):
    return (Shifting if cfg.seed == 0 and cfg.ema_decay == 0 else torch.optim.SGD)(model.parameters(), cfg.lr, 0.9)
"""


def test_an_optimizer_with_modes_gives_its_evaluation_weights_and_probes_change_nothing(tmp_path):
    for name, flags in {"modes": "--ema-decay 0", "unprobed": "--ema-decay 0 --eval-every 0", "plain": ""}.items():
        (tmp_path / name).mkdir()
        with_code(tmp_path / name, WITH_MODES, flags)
    shifted = {name: weight + 0.3 for name, weight in weights(tmp_path / "plain/run").items()}
    assert_close(weights(tmp_path / "modes/run"), shifted, 0)
    assert_close(weights(tmp_path / "unprobed/run"), shifted, 0)


def test_an_optimizer_that_needs_a_closure_is_refused(tmp_path):
    with pytest.raises(ValueError, match="LBFGS needs a closure"):
        with_code(tmp_path, "def build_optimizer(model, cfg): return torch.optim.LBFGS(model.parameters())")


def test_gradients_in_a_probe_are_refused_with_advice_that_works(tmp_path):
    source = """
    def run_batch(model, batch, cfg):
        with {}:
            x = batch[0].clone().requires_grad_()
            return dict(loss=(torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum(), len(x)))
    """
    with pytest.raises(ValueError, match=r"with torch\.enable_grad\(\)"):
        with_code(tmp_path, source.format("torch.device('cpu')"))
    assert with_code(tmp_path, source.format("torch.enable_grad()"))["best_step"] == 6


@pytest.mark.parametrize("size", [1, 2, 5, 64, 1000, 4097])
def test_a_computed_order_uses_each_row_once(size):
    order = Permutation(size, np.random.default_rng(size))
    rows = np.concatenate([order[start : start + 7] for start in range(0, size, 7)])
    assert sorted(rows) == list(range(size))
    assert size < 1000 or abs(np.corrcoef(rows, np.arange(size))[0, 1]) < 0.1


def test_a_billion_rows_need_no_memory(tmp_path):
    source = """
    class Rows:
        def __len__(self): return 10**9
        def __getitems__(self, rows): return torch.tensor(rows)[:, None].expand(-1, 4) / 1e9, torch.zeros(len(rows), 1)
    def load_data(cfg): return dict(train=Rows(), val=Rows()), dict()
    """
    tracemalloc.start()  # which NumPy reports to
    assert with_code(tmp_path, source, "--stop-at 3 --checkpoint-every 0 --probe-rows 16")["step"] == 3
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
