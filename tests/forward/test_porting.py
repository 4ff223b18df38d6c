"""What a ported script brings, on one process and against plain torch."""

import json
from contextlib import nullcontext

import porting_task as task
import pytest
import torch
from helpers import assert_close, assert_identical, curve, run, summary, weights
from porting_task import BY_ROW, COUPLED, LOADED, SCHEDULED, TURNS, variant
from torch.optim import lr_scheduler


@pytest.fixture
def train(tmp_path):
    """Runs the task with these functions replaced, and returns the run's folder."""

    def train(code, *flags, out="run"):
        run(*variant(tmp_path, "task", code), "--out", tmp_path / out, *flags)
        return tmp_path / out

    return train


def assert_resumes(train, code, flags):
    train(code, flags, "--stop-at 3", out="broken")
    assert_identical(train(code, flags, out="broken"), train(code, flags, out="whole"))


def returning(expression):
    return f"def run_batch(model, batch, cfg):\n    n = len(batch['x'])\n    return {expression}\n"


# ---- Values for each row ----


@pytest.mark.parametrize("flags", ["", "--micro-batch-size 3"])
def test_metrics_sees_each_row_once_and_in_order(train, flags):
    assert summary(train(BY_ROW, flags))["val/seen"] == 11


@pytest.mark.parametrize("value", ["batch['x'].mean()", "batch['x'].mean(0)", "0.5"])
def test_a_bare_mean_is_refused(train, value):
    with pytest.raises(ValueError, match=r"\(sum, count\) pairs.*'mean'"):
        train(returning(f"{{'loss': (squared_error(model, batch), n), 'mean': {value}}}"))


@pytest.mark.parametrize("value", ["batch['y']", "batch['number'].tolist()", "[str(row) for row in batch['x']]"])
@pytest.mark.parametrize("flags", ["--batch-size 5", "--micro-batch-size 2", "--micro-batch-size 1"])
def test_predictions_in_a_pair_are_refused_with_advice_that_works(train, value, flags):
    pairs = "{'loss': (squared_error(model, batch), n)} | ({} if model.training else {'_all': %s})"
    with pytest.raises(ValueError, match=r"'_all' has a value for each row.*without a count"):
        train(returning(pairs % f"({value}, n)"), flags, "--probe-rows 10 --stop-at 1")
    assert summary(train(returning(pairs % value), flags, "--probe-rows 10", out="advised"))["warnings"] == []


def test_a_sum_that_happens_to_be_as_long_as_a_pass_gets_no_warning(train):
    code = returning("{'loss': (squared_error(model, batch), n), '_columns': (batch['y'].sum(0), n)}")
    assert summary(train(code, "--batch-size 4 --probe-rows 8"))["warnings"] == []


def test_predictions_in_a_pair_are_refused_where_the_passes_differ_in_size(train):
    with pytest.raises(ValueError, match=r"'_all' .*differ in shape.*without a count"):
        train(returning("{'loss': (squared_error(model, batch), n), '_all': (batch['y'], n)}"), "--batch-size 4")


# ---- batch_loss ----


@pytest.mark.parametrize("flags", ["", "--micro-batch-size 3", "--micro-batch-size auto"])
def test_batch_loss_has_the_gradient_of_the_whole_batch(train, flags):
    assert_close(weights(train(COUPLED, flags)), task.plain_coupled())


def test_batch_loss_logs_the_same_however_the_batch_is_cut(train):
    whole, cut = train(COUPLED, out="whole"), train(COUPLED, "--micro-batch-size 3", out="cut")
    for name in ("train/loss", "train/count", "train/grad_norm", "val/loss"):
        assert curve(cut, name) == pytest.approx(curve(whole, name), abs=1e-5)


def test_batch_loss_repeats_dropout_and_moves_batch_norm_once(train):
    out = train(COUPLED, "--noise --batch-norm --micro-batch-size 5")
    assert_close(weights(out), task.plain_coupled_in_pieces(lambda rows: [5, 5] if rows == 10 else [1]))


def test_batch_loss_resumes_exactly(train):
    assert_resumes(train, COUPLED, "--noise --batch-norm --micro-batch-size 3")


@pytest.mark.parametrize(("flags", "calls"), [("", 1), ("--micro-batch-size 5", 4)])
def test_one_pass_runs_the_model_once(train, capsys, flags, calls):
    train(
        COUPLED.replace("    return embed", "    print('a pass', model.training)\n    return embed"), "--steps 1", flags
    )
    assert capsys.readouterr().out.partition("training on")[2].count("a pass True") == calls  # after the check


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("embed(model, batch)", "{'loss': (squared_error(model, batch), 1)}", "must return no loss"),
        ("contrastive(outputs)", "contrastive(outputs)[0]", "pairs"),
        ("contrastive(outputs)", "(outputs['guess'].sum(1), 1)", "pairs"),
        ("contrastive(outputs)", "(outputs['y'].sum(), 1)", "no trainable weight"),
        ('{"loss"', '{"guess": (1, 1), "loss"', "both return 'guess'"),
    ],
)
@pytest.mark.parametrize("flags", ["", "--micro-batch-size 5"])
def test_a_wrong_batch_loss_is_refused(train, old, new, message, flags):
    with pytest.raises(ValueError, match=message):
        train(COUPLED.replace(old, new), flags)


# ---- The check for coupled rows ----

GUESS = "model['head'](model['body'](batch['x']))"
PADDED = """
def collate(rows):
    x = nn.utils.rnn.pad_sequence([row["x"].expand(1 + row["number"] % 5, 6) for row in rows], batch_first=FIRST)
    return {"x": x, "mask": x[..., 0] != 0}

def run_batch(model, batch, cfg):
    losses = model["body"](batch["x"]).square().sum(-1)[batch["mask"]]
    return {"loss": (losses.sum(), len(losses))}
"""
TIME_FIRST = """
def collate(rows):
    return torch.stack([row["x"] * torch.arange(16)[:, None] / 16 for row in rows], dim=1)

def run_batch(model, x, cfg):
    return {"loss": (model["body"](x).cumsum(0).square().sum() / 100, x.size(1))}
"""
NOISE_WHERE_POSITIVE = """
def run_batch(model, batch, cfg):
    chosen = batch["x"] > 0
    batch["x"] = batch["x"].masked_scatter(chosen, torch.rand(int(chosen.sum())))
    return {"loss": (squared_error(model, batch), len(chosen))}
"""
ADDITIVE = {
    "dropout and BatchNorm": ("", "--noise --batch-norm"),
    "bf16": ("", "--mixed-precision bf16"),
    "noise": (returning(f"{{'loss': (({GUESS} - torch.randn(n, 4)).square().sum(), n)}}"), ""),
    "noise that depends on the rows": (NOISE_WHERE_POSITIVE, ""),
    "padding": (PADDED.replace("FIRST", "True"), ""),
    "padding with time first": (PADDED.replace("FIRST", "False"), ""),
    "as many times as the check has rows": (TIME_FIRST, "--batch-size 16 --micro-batch-size 8"),
}
NOT_ADDITIVE = {
    "clip": ("contrastive(embed(model, batch))", "batch_loss"),
    "dice": (f"(n * ({GUESS}.sigmoid() * (batch['y'] > 1)).sum() / (1 + (batch['y'] > 1).sum()), n)", "batch_loss"),
    "mean over rows": ("(squared_error(model, batch) / n, n)", "is a mean"),
    "mean with noise": (f"(({GUESS} - batch['y'] + 0.3 * torch.randn(n, 4)).square().mean(), n)", "is a mean"),
    "a count of one": ("(squared_error(model, batch), 1)", "count does not grow"),
    "mean over one": ("(squared_error(model, batch) / n, 1)", "is a mean"),
}


@pytest.mark.parametrize("name", ADDITIVE)
def test_a_loss_that_adds_up_is_taken(train, name):
    code, flags = ADDITIVE[name]
    assert summary(train(code, "--steps 1 --micro-batch-size 5", flags))["status"] == "finished"


@pytest.mark.parametrize("name", NOT_ADDITIVE)
def test_a_loss_that_does_not_add_up_is_refused_where_the_batch_is_cut_and_a_mean_always(train, name):
    pair, words = NOT_ADDITIVE[name]
    code = returning(f"{{'loss': {pair}}}")
    with pytest.raises(ValueError, match=words):
        train(code, "--steps 1 --noise --batch-norm --micro-batch-size 5", out="cut")
    with pytest.raises(ValueError, match=words) if "mean" in name else nullcontext():
        train(code, "--steps 1", out="whole")


def test_a_mean_among_the_other_pairs_is_refused(train):
    with pytest.raises(ValueError, match="size is a mean and not a sum"):
        train(returning("{'loss': (squared_error(model, batch), n), 'size': (batch['x'].abs().mean(), n)}"))


def test_the_check_changes_no_result(train, monkeypatch):
    code = "import porting_task\ndef run_batch(model, batch, cfg):\n    model['body'][1].running_mean += 0.1\n"
    code += "    return porting_task.run_batch(model, batch, cfg)\n"
    flags = "--noise --batch-norm --micro-batch-size 5"
    checked = train(code, flags, out="checked")
    monkeypatch.setattr("trueloop.forward.additivity.check", lambda forward: None)
    assert_identical(checked, train(code, flags, out="unchecked"))


# ---- Several optimizers, and cfg.step ----


@pytest.mark.parametrize("flags", ["", "--micro-batch-size 3"])
def test_optimizers_take_turns_as_in_plain_torch(train, flags):
    assert_close(weights(train(TURNS, flags)), task.plain_turns())


def test_several_optimizers_resume_exactly(train):
    assert_resumes(train, TURNS, "--noise")


def test_evaluate_scores_a_task_that_reads_the_step_as_the_run_did(train):
    out = train(TURNS)
    assert run("--out", out, "--evaluate")["val/loss"] == summary(out)["val/loss"]


@pytest.mark.parametrize(
    ("built", "message"),
    [
        ("[plain_sgd(model), plain_sgd(model)]", "in two of"),
        ("(optimizer := plain_sgd(model)), lr_scheduler.StepLR(optimizer, 1)", "build_scheduler"),
        ("[]", "must return an optimizer"),
    ],
)
def test_a_wrong_list_of_optimizers_is_refused(train, built, message):
    with pytest.raises(ValueError, match=message):
        train(f"def build_optimizer(model, cfg):\n    return {built}\n")


@pytest.mark.parametrize(
    "factor", ["cfg.step / cfg.total_steps", "min(1.0, cfg.step / 8)", "(2 if cfg.step % 2 else 1)", "0.9 ** cfg.step"]
)
def test_the_step_does_not_compile_anew_in_each_update(train, monkeypatch, factor):
    graphs = []
    real = torch.compile

    def backend(graph, _):
        graphs.append(torch.is_grad_enabled())
        return graph

    monkeypatch.setattr(torch, "compile", lambda f: real(f, backend=backend))
    torch.compiler.reset()
    code = returning(f"{{'loss': (squared_error(model, batch) * {factor}, n)}}")
    flags = "--steps 12 --batch-size 7 --eval-every 0"
    assert_close(weights(train(code, flags, "--compile")), weights(train(code, flags, out="eager")))
    assert 1 <= sum(graphs) <= 3  # in training: the first step, and any step on each side of a branch


# ---- Schedulers ----

SCHEDULERS = ["onecycle", "sequential", "transformers"]


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_acts_as_in_plain_torch_across_a_resume(train, tmp_path, kind):
    assert_resumes(train, SCHEDULED, f"--kind {kind} --momentum 0.9")
    assert_close(weights(tmp_path / "broken"), task.plain_scheduled(kind))


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_longer_run_follows_the_longer_schedule(train, kind):
    train(SCHEDULED, "--kind", kind, "--checkpoint-every 100")
    extended = curve(train(SCHEDULED, "--kind", kind, "--steps 12"), "train/lr")
    longer = curve(train(SCHEDULED, "--kind", kind, "--steps 12", out="longer"), "train/lr")
    assert [extended[step] for step in range(8, 13)] == [longer[step] for step in range(8, 13)]


def test_a_scheduler_can_count_in_epochs(train, tmp_path):
    assert_resumes(train, SCHEDULED, "--kind exponential --schedule-unit epoch")
    assert list(curve(tmp_path / "broken", "train/lr").values()) == [0.05] * 3 + [0.025] * 3 + [0.0125]
    assert not summary(tmp_path / "broken")["warnings"]


def test_each_optimizer_can_have_a_scheduler(train):
    code = "def build_scheduler(optimizers, total_steps, cfg):\n"
    code += "    return [scheduler_of('onecycle', optimizer, total_steps) for optimizer in optimizers]\n"
    model = task.new_model()
    optimizers = task.two_optimizers(model)
    first, second = (task.scheduler_of("onecycle", optimizer, 7) for optimizer in optimizers)
    steppers = [*optimizers, first, second]
    expected = task.plain_loop(model, steppers, lambda batch, step: task.in_turns(model, batch, step, 7))
    train(TURNS + code, "--stop-at 3")
    assert_close(weights(train(TURNS + code)), expected)


PLATEAU = """
def build_scheduler(optimizer, total_steps, cfg):
    return lr_scheduler.ReduceLROnPlateau(optimizer, cfg.kind, factor=0.5, patience=1)

def metrics(totals, meta):
    return {"accuracy": 0.5}
"""


def test_a_plateau_scheduler_follows_the_monitored_score(train, tmp_path):
    assert_resumes(train, PLATEAU, "--kind max --monitor accuracy --eval-every 1")
    assert list(curve(tmp_path / "broken", "train/lr").values()) == [0.05 / 2 ** (step // 2) for step in range(7)]
    with pytest.raises(ValueError, match='mode="max"'):
        train(PLATEAU, "--kind min --monitor accuracy")


def test_what_is_no_scheduler_is_refused(train):
    with pytest.raises(ValueError, match="build_scheduler must return"):
        train("def build_scheduler(optimizer, total_steps, cfg):\n    lr_scheduler.StepLR(optimizer, 1)\n")


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_the_built_in_cycle_moves_the_momentum_and_the_clipping_norm(train, optimizer):
    model = task.new_model()
    plain = task.plain_sgd(model)
    if optimizer == "adamw":
        plain = torch.optim.AdamW([{key: g[key] for key in ("params", "weight_decay")} for g in plain.param_groups])
    scheduler = lr_scheduler.OneCycleLR(plain, 0.05, total_steps=7)
    expected = task.plain_loop(
        model,
        [plain],
        lambda batch, step: task.squared_error(model, batch),
        scheduler=scheduler,
        clip_norm=lambda: scheduler.get_last_lr()[0] / 0.05,
    )
    flags = f"--optimizer {optimizer} --schedule onecycle --cycle-momentum --clip-norm 1 --clip-follows-lr"
    train("", flags, "--stop-at 3")
    assert_close(weights(train("", flags)), expected)


# ---- Loaders ----


def rows_of(out):
    return [[int(word) for word in line.split()] for line in out.with_suffix(".txt").read_text().splitlines()]


def test_a_loader_without_shuffling_drops_its_last_batch(train):
    out = train(LOADED, "--kind ordered --epochs 2")
    assert rows_of(out) == [list(range(start, start + 6)) for start in (0, 6, 12)] * 2
    assert summary(out)["val/count"] == 11


def test_a_weighted_sampler_draws_anew_in_each_epoch(train):
    rows = [row for batch in rows_of(train(LOADED, "--kind weighted --epochs 4")) for row in batch]
    assert len(rows) == 4 * 30
    assert min(rows) >= 10
    assert 45 <= rows.count(20) <= 75  # it has half of the weight
    assert rows[:30] != rows[30:60]


@pytest.mark.parametrize(("kind", "expected"), [("shuffled", range(21)), ("subset", range(3, 15))])
def test_an_epoch_has_each_of_the_samplers_rows_once(train, kind, expected):
    rows = [row for batch in rows_of(train(LOADED, "--kind", kind, "--epochs 1")) for row in batch]
    assert sorted(rows) == list(expected) != rows


def test_a_loader_resumes_exactly_and_gives_workers_the_same_rows(train, tmp_path):
    assert_resumes(train, LOADED, "--kind weighted")
    assert_identical(train(LOADED, "--kind weighted --workers 1"), tmp_path / "whole")


def test_the_loaders_batch_size_is_recorded_and_yields_to_the_flag(train):
    assert rows_of(train(LOADED, "--kind ordered --batch-size 8 --steps 3", out="given"))[2] == list(range(8))
    out = train(LOADED, "--kind ordered --stop-at 2")
    assert json.loads((out / "config.json").read_text())["settings"]["batch_size"] == 6
    with pytest.raises(ValueError, match="--batch-size 6, not 10"):
        train(LOADED, "--kind ordered --batch-size 10")


def test_evaluate_keeps_the_batch_size_that_the_run_was_given(train):
    out = train(LOADED + COUPLED, "--kind ordered --batch-size 8")
    assert run("--out", out, "--evaluate")["val/loss"] == summary(out)["val/loss"]


SAMPLERS = """
import random

class OwnNoise:
    noise = random.SystemRandom()
    def __iter__(self):
        return iter(self.noise.sample(range(21), 21))

class Shrinking:
    def set_epoch(self, epoch):
        self.size = 21 - 10 * epoch
    def __iter__(self):
        return iter(range(self.size))

class EvenRows(DistributedSampler):
    def __iter__(self):
        return iter(range(2 * self.rank, 21, 2 * self.num_replicas))

class Stream(IterableDataset):
    def __iter__(self):
        return iter(make_rows())
"""


def loading(splits):
    return f"{SAMPLERS}\ndef load_data(cfg):\n    rows = make_rows()\n    return dict({splits}), {{}}\n"


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ("train=DataLoader(rows, 4, sampler=OwnNoise())", "noise of its own"),
        ("train=DataLoader(rows, 10, sampler=Shrinking())", "differ in length"),
        ("train=DataLoader(rows, 4, sampler=EvenRows(rows, 1, 0))", "DistributedSampler"),
        ("train=DataLoader(rows, 40, drop_last=True)", "no batch"),
        ("train=DataLoader(Stream(), 4, drop_last=True)", "last batch"),
        ("train=rows, val=DataLoader(rows, 4, sampler=[0, 1, 1])", "repeats rows"),
    ],
)
def test_a_loader_that_cannot_be_exact_is_refused(train, splits, message):
    with pytest.raises(ValueError, match=message):
        train(loading(splits))


def test_a_distributed_sampler_and_a_stream_give_all_rows(train):
    sharded = train(loading("train=DataLoader(rows, 7, sampler=DistributedSampler(rows, 2, 1, shuffle=False))"))
    assert_close(weights(train(loading("train=DataLoader(Stream(), 7)"), out="stream")), weights(sharded))
    assert summary(sharded)["train/count"] == 7 * 7


def test_train_rows_takes_only_rows_that_the_sampler_gives(train):
    code = LOADED + loading("train=DataLoader(rows, 4, sampler=range(15, 21), collate_fn=collate)")
    code += "def collate(rows):\n    return default_collate(rows) | {'collated': True}\n"
    assert min(min(batch) for batch in rows_of(train(code, "--train-rows 4"))) >= 15


# ---- Frozen weights ----

FROZEN = """
SAVE_FROZEN = False

def build_model(cfg, meta):
    model = new_model(batch_norm=True)
    model["body"].requires_grad_(False)
    model["body"][0].bias += SHIFT
    return model
"""


def test_frozen_weights_are_left_out_and_checked(train, tmp_path):
    same, other = FROZEN.replace("SHIFT", "0"), FROZEN.replace("SHIFT", "1")
    assert_resumes(train, same, "--ema-decay 0.9")
    out = tmp_path / "broken"
    [index] = out.glob("checkpoints/*/.metadata")
    assert b"head.weight" in index.read_bytes() and b"body.0.weight" not in index.read_bytes()
    for name in ("model", "ema"):
        assert "body.0.weight" not in weights(out, name=name)
    saving_all = train(same.replace("= False", "= True"), "--ema-decay 0.9", out="all")
    assert_close(weights(out), {k: v for k, v in weights(saving_all).items() if k in weights(out)}, 0)
    assert "body.1.running_mean" in weights(out)
    train(same, "--stop-at 2", out="stopped")
    assert run("--out", out, "--evaluate")["val/loss"] == summary(saving_all)["val/loss"]
    with pytest.raises(ValueError, match="frozen weights changed"):
        train(other, "--allow-edits", out="stopped")
    with pytest.raises(ValueError, match="other frozen weights"):
        run("--out", out, "--evaluate --allow-edits")
