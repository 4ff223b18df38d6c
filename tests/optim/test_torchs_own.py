"""torch's own optimizer, scheduler and AveragedModel in the places of trueloop's, with no other change to train.py."""

from types import SimpleNamespace

import pytest
import reference
import torch
import toy_task
from helpers import (
    TRAIN,
    assert_close,
    assert_identical,
    batches_of,
    edited,
    error_lines,
    launch_many,
    on_ranks,
    run_script,
    summary,
    toy,
    weights,
    with_trueloop,
    words,
)
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import default_collate

OURS = {
    "optimizer": "optimizer = Optimizer(forward, task, cfg)",
    "scheduler": "scheduler = Scheduler(optimizer, scheduled_rate, task, cfg)",
    "ema": "ema = EMA(forward, cfg.ema_decay)",
}
TORCHS = {
    "optimizer": "torch.optim.AdamW(model.parameters(), lr=cfg.lr, weight_decay=0.1)",
    "scheduler": "torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, batches.total_steps)",
    "ema": "torch.optim.swa_utils.AveragedModel(model)",
}


def script_with(folder, **lines):
    folder.mkdir(exist_ok=True)
    return edited(folder, {OURS[name]: f"{name} = {line}" for name, line in lines.items()})


def plain_loop(batches, nan_row):
    model, rows = (
        toy_task.build_model(SimpleNamespace(**vars(toy_task.Options()), seed=0), {}),
        toy_task.make_rows(21, 1),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.1)
    scheduler, average = lr_scheduler.CosineAnnealingLR(optimizer, len(batches)), swa_utils.AveragedModel(model)
    for batch in batches:
        if nan_row not in batch:
            _, inputs, targets, mask = default_collate([rows[row] for row in batch])
            optimizer.zero_grad()
            (((model(inputs) - targets) * mask).square().sum() / mask.sum()).backward()
            optimizer.step()
            average.update_parameters(model)
        scheduler.step()
    return model.state_dict(), average.module.state_dict()


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_all_three_give_a_plain_loops_weights_and_skip_a_bad_update(tmp_path):
    last, average = plain_loop(batches_of(tmp_path / "rows"), nan_row=3)
    result = run_script(script_with(tmp_path, **TORCHS), *toy(tmp_path / "run", "--nan-rows 3"))
    assert result["train/skipped"] >= 2
    assert_close(weights(tmp_path / "run"), last)
    assert_close(weights(tmp_path / "run", name="ema"), average)
    assert run_script(tmp_path / "train.py", "--evaluate --use ema --out", tmp_path / "run")["val/loss"] > 0


@pytest.mark.parametrize(
    "lines",
    [
        *({name: line} for name, line in TORCHS.items()),
        TORCHS,
        {"optimizer": "torch.optim.Adam(model.parameters(), fused=True)"},
        {"scheduler": "torch.optim.lr_scheduler.OneCycleLR(optimizer, cfg.lr, batches.total_steps)"},
        {"scheduler": "torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)"},
        {name: f"accelerator.prepare({TORCHS[name]})" for name in ("optimizer", "scheduler")},
        {"optimizer": "accelerator.prepare(Optimizer(forward, task, cfg))"},
    ],
)
def test_a_resume_is_exact(tmp_path, lines):
    script, flags = script_with(tmp_path, **lines), "--noise --batch-norm --nan-rows 3"
    run_script(script, *toy(tmp_path / "whole", flags))
    run_script(script, *toy(tmp_path / "broken", flags, "--stop-at 4"))
    run_script(script, *toy(tmp_path / "broken", flags))
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    assert all(weight.isfinite().all() for weight in weights(tmp_path / "whole").values())


def test_they_work_under_ddp_zero_and_fsdp(tmp_path):
    lines = {"optimizer": TORCHS["optimizer"], "scheduler": TORCHS["scheduler"]}
    script, runs = script_with(tmp_path, **lines), []
    run_script(script, *toy(tmp_path / "one", "--nan-rows 3"))
    for layout in ("ddp", "zero", "fsdp"):
        flags = toy(tmp_path / layout, "--nan-rows 3 --parallel", layout)
        runs += [[*flags, "--stop-at 4"], flags]
    launch_many(2, runs, script=script, env=with_trueloop())
    for layout in ("ddp", "zero", "fsdp"):
        assert_close(weights(tmp_path / layout), weights(tmp_path / "one"), 1e-4)


def test_accelerate_gives_our_optimizer_back_under_fsdp_too(tmp_path):
    script = script_with(tmp_path, optimizer="accelerator.prepare(Optimizer(forward, task, cfg))")
    launch_many(2, [toy(tmp_path / "run", "--parallel fsdp")], script=script, env=with_trueloop())
    assert_close(weights(tmp_path / "run"), reference.sgd(batches_of(tmp_path / "rows"))[0])


def test_averaged_model_is_refused_under_fsdp_in_one_line(tmp_path):
    script = script_with(tmp_path, ema=TORCHS["ema"])
    result = on_ranks(2, script, *words(*toy(tmp_path / "run", "--parallel fsdp")), env=with_trueloop())
    assert "trueloop's EMA" in error_lines(result)[0] and "Traceback" not in result.stderr


def test_a_strategy_takes_torchs_optimizer_and_refuses_its_scheduler(tmp_path):
    script = script_with(tmp_path / "a", optimizer=TORCHS["optimizer"], ema=TORCHS["ema"])
    launch_many(2, [toy(tmp_path / "run", "--strategy diloco --sync-every 2")], script=script, env=with_trueloop())
    assert summary(tmp_path / "run")["status"] == "finished"
    with pytest.raises(ValueError, match="a strategy needs the rate of any step"):
        run_script(script_with(tmp_path / "b", **TORCHS), *toy(tmp_path / "other", "--strategy diloco"))


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("optimizer", "--optimizer muon"),
        ("optimizer", "--weight-decay 0.3"),
        ("optimizer", "--momentum 0.5"),
        ("scheduler", "--schedule linear"),
        ("scheduler", "--warmup-steps 2"),
        ("ema", "--ema-decay 0.5"),
    ],
)
def test_a_flag_that_the_object_overrules_is_refused(tmp_path, name, flag):
    with pytest.raises(ValueError, match=f"{flag.split()[0]} has no effect"):
        run_script(script_with(tmp_path, **{name: TORCHS[name]}), *toy(tmp_path / "run", flag))
    assert not (tmp_path / "run/config.json").exists()


def test_the_rate_is_refused_only_if_the_line_does_not_read_it(tmp_path):
    fixed = script_with(tmp_path / "a", optimizer="torch.optim.AdamW(model.parameters(), lr=3e-4)")
    with pytest.raises(ValueError, match="--lr has no effect"):
        run_script(fixed, *toy(tmp_path / "run", "--lr 0.01"))
    reading = script_with(tmp_path / "b", optimizer=TORCHS["optimizer"])
    assert run_script(reading, *toy(tmp_path / "run", "--lr 0.01"))["status"] == "finished"


@pytest.mark.parametrize(
    ("name", "hook"),
    [("optimizer", "build_optimizer"), ("scheduler", "build_scheduler"), ("scheduler", "learning_rate")],
)
def test_a_hook_that_the_object_overrules_is_refused(tmp_path, name, hook):
    (tmp_path / "task.py").write_text(f"from toy_task import *\ndef {hook}(*_): pass")
    with pytest.raises(ValueError, match=f"overrules the task's {hook}"):
        run_script(
            script_with(tmp_path, **{name: TORCHS[name]}), "--task", tmp_path / "task.py", "--out", tmp_path / "a"
        )


@pytest.mark.parametrize("line", [OURS["optimizer"].partition(" = ")[2], TORCHS["optimizer"]])
def test_step_hooks_are_called_once_an_update(tmp_path, capsys, line):
    hooks = """
    optimizer.register_step_pre_hook(lambda *_: print("before"))
    optimizer.register_step_post_hook(lambda *_: print("after"))
    everywhere = register_optimizer_step_post_hook(lambda *_: print("global"))
    progress = Progress()"""
    changes = {OURS["optimizer"]: f"optimizer = {line}", "\n    progress = Progress()": hooks}
    changes |= {"    bar.close()": "    everywhere.remove()"}
    changes |= {"import math": "import math\nfrom torch.optim.optimizer import register_optimizer_step_post_hook"}
    run_script(edited(tmp_path, changes), *toy(tmp_path / "run", "--steps 2 --eval-every 0"))
    said = [line for line in capsys.readouterr().out.splitlines() if line in ("before", "after", "global")]
    assert said == ["before", "global", "after"] * 2


def test_without_prepare_a_plain_optimizer_is_refused(tmp_path):
    [line] = [line for line in TRAIN.read_text().splitlines() if "= prepare(" in line]
    script = edited(tmp_path, {OURS["optimizer"]: f"optimizer = {TORCHS['optimizer']}", line: ""})
    with pytest.raises(ValueError, match="must first pass through `prepare`"):
        run_script(script, *toy(tmp_path / "run"))


def test_the_summarys_step_is_the_loops(tmp_path):
    [line] = [line for line in TRAIN.read_text().splitlines() if "history.add(" in line]
    script = edited(tmp_path, {line: f"        if progress.step % 2:\n    {line}"})
    result = run_script(script, *toy(tmp_path / "run", "--steps 6 --eval-every 6"))
    assert (result["step"], result["best_step"]) == (6, 6)
