"""All state resumes: each process's own, and whatever an optimizer holds. What could not is refused."""

import pytest
from helpers import TRAIN, assert_identical, checkpoints, configured, curve, error_lines, launch_many, on_ranks, run
from torch import nn

from trueloop.optim import building

CARRIED = """
from torch.utils.data import DataLoader, TensorDataset
DEFAULTS = {"steps": 150, "lr": 0.05, "trackers": ["none"], "eval_every": 0}
def load_data(cfg):  # row b of each batch continues stream b, and its target is that stream's input before
    values = torch.randn(201, 16, 1)
    rows = TensorDataset(torch.arange(16).repeat(200), values[1:].flatten(0, 1), values[:-1].flatten(0, 1))
    return {"train": DataLoader(rows, batch_size=16, shuffle=False)}, {}
def build_model(cfg, meta):
    model = nn.Linear(2, 1)
    model.hidden = nn.Buffer(torch.zeros(16, 1))
    return model
def run_batch(model, batch, cfg):
    stream, x, y = batch
    guess = model(torch.cat([x, model.hidden[stream]], dim=1))
    if model.training:
        model.hidden[stream] = x
    return {"loss": ((guess - y).square().sum(), len(y))}
"""
REPLAYED = """
class Replaying(nn.Linear):
    seen = None
    def get_extra_state(self): return {"seen": self.seen}
    def set_extra_state(self, state): self.seen = state["seen"]
def build_model(cfg, meta): return Replaying(6, 50)
def run_batch(model, batch, cfg):
    x, y = batch[1:3]
    if model.training:
        if model.seen:
            x, y = torch.cat([model.seen[0], x]), torch.cat([model.seen[1], y])
        model.seen = x[-10:], y[-10:]
    return {"loss": ((model(x) - y).square().sum(), y.numel())}
"""
SLOWING = """
class Slowing(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})
        self.calls = 0
    def state_dict(self): return super().state_dict() | {"calls": self.calls}
    def load_state_dict(self, saved): super().load_state_dict(saved); self.calls = saved["calls"]
    @torch.no_grad()
    def step(self):
        self.state["done"] = self.state.get("done", torch.zeros(())) + 1
        self.calls += 1
        for group in self.param_groups:
            group["scale"] = 0.9 * group.get("scale", 1)
            for weight in group["params"]:
                weight -= group["lr"] * group["scale"] * weight.grad / (self.state["done"] * self.calls) ** 0.25
def build_optimizer(model, cfg): return Slowing(model.parameters(), cfg.lr)
"""


def task(folder, name, source):
    (folder / f"{name}.py").write_text(f"import toy_task\nfrom toy_task import *\n{source}")
    return ["--task", folder / f"{name}.py", "--out"]


def test_each_process_keeps_its_own_buffers_and_extra_state_across_a_resume(tmp_path):
    runs = []
    for name, source in {"carried": CARRIED, "replayed": REPLAYED}.items():
        flags = task(tmp_path, name, source)
        runs += [[*flags, tmp_path / name], [*flags, tmp_path / f"{name}-cut", "--stop-at 4"]]
        runs += [[*flags, tmp_path / f"{name}-cut"]]
    launch_many(2, [*runs, [*flags, tmp_path / "moved", "--stop-at 4"]])
    assert curve(tmp_path / "carried", "train/loss")[150] < 1e-3
    for name in ("carried", "replayed"):
        assert_identical(tmp_path / f"{name}-cut", tmp_path / name)
    with pytest.raises(ValueError, match="2 processes"):
        run(*flags, tmp_path / "moved")
    assert "2 processes" in error_lines(on_ranks(3, TRAIN, *flags, tmp_path / "moved"))[0]


def test_muon_leaves_the_head_to_adamw_wherever_the_embeddings_stand():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 9), nn.Embedding(9, 4))
    groups = building.default_optimizer(model, configured("--optimizer muon")).param_groups
    [hidden] = [group["params"] for group in groups if group.get("muon")]
    assert list(map(id, hidden)) == [id(model[0].weight)]


def test_all_of_an_optimizers_state_dict_is_resumed(tmp_path):
    flags = task(tmp_path, "slowing", SLOWING)
    run(*flags, tmp_path / "whole")
    run(*flags, tmp_path / "cut", "--stop-at 4")
    run(*flags, tmp_path / "cut")
    assert_identical(tmp_path / "cut", tmp_path / "whole")


REFUSED = {
    "optimizer .* not the model's": """
shift = nn.Parameter(torch.zeros(1))
def build_optimizer(model, cfg): return torch.optim.SGD([*model.parameters(), shift], cfg.lr)
""",
    "SGD optimizer steps a weight that is not the model's": """
shift = nn.Parameter(torch.zeros(1))
mine = torch.optim.SGD([shift], 0.1)
def run_batch(model, batch, cfg):
    mine.step()
    return {"loss": ((model(batch[1]) + shift).sum(), len(batch[1]))}
""",
    "first.weight.* came or went in mid-run": """
from torch.nn.utils import prune
def run_batch(model, batch, cfg):
    if model.training and cfg.step == 1 and not prune.is_pruned(model):
        prune.l1_unstructured(model.first, "weight", 0.5)
    return toy_task.run_batch(model, batch, cfg)
""",
    "the frozen weight first.bias has changed": """
SAVE_FROZEN = False
def run_batch(model, batch, cfg):
    model.first.bias.data += model.training
    return toy_task.run_batch(model, batch, cfg)
""",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_no_checkpoint_could_hold_is_refused_before_one_is_written(tmp_path, cause):
    with pytest.raises(ValueError, match=cause):
        run(*task(tmp_path, "odd", REFUSED[cause]), tmp_path / "run", "--odd-parameters --checkpoint-every 2")
    assert not checkpoints(tmp_path / "run")


def test_a_model_that_is_ready_for_pruning_is_pruned_in_mid_run_and_resumed(tmp_path):
    source = """
from torch.nn.utils import prune
def build_model(cfg, meta):
    model = toy_task.build_model(cfg, meta)
    prune.identity(model.first, "weight")
    return model
def run_batch(model, batch, cfg):
    if model.training and cfg.step == 2:
        model.first.weight_mask.copy_(model.first.weight_orig.abs() > 0.2)
    return toy_task.run_batch(model, batch, cfg)
"""
    flags = task(tmp_path, "pruned", source)
    run(*flags, tmp_path / "whole")
    run(*flags, tmp_path / "cut", "--stop-at 4")
    run(*flags, tmp_path / "cut")
    assert_identical(tmp_path / "cut", tmp_path / "whole")
