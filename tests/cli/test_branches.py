"""--branch and --replay: any update of a run can be reached again."""

import json
import shutil
from pathlib import Path

import pytest
from devices import variant
from helpers import (
    ROOT,
    assert_close,
    assert_identical,
    checkpoints,
    curve,
    edited,
    history,
    launch_many,
    run,
    run_script,
    summary,
    toy,
    weights,
)
from safetensors.torch import load_file

import trueloop
from trueloop.compare import compare_command

NOISY = "--noise --batch-norm --steps 12 --optimizer adamw --lr 0.01 --ema-decay 0.5 --checkpoint-every 4 --keep 2"


def files_of(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    out = tmp_path_factory.mktemp("parent") / "a"
    run(*toy(out, NOISY))
    assert checkpoints(out) == [8, 12]
    before = files_of(out)
    yield out
    assert files_of(out) == before


@pytest.mark.parametrize("step", [0, 5, 8, 10, 12])
def test_with_no_change_it_ends_with_the_parents_bits(parent, tmp_path, step):
    result = run(f"--branch {parent}@{step} --out", tmp_path / "b")
    assert_identical(tmp_path / "b", parent)
    assert_close(weights(tmp_path / "b", name="ema"), weights(parent, name="ema"), 0)
    assert result["warnings"] == [] and [path.name for path in tmp_path.iterdir()] == ["b"]


def test_a_decay_from_a_constant_rate_equals_the_run_that_was_planned_so(parent, tmp_path):
    run(f"--branch {parent}@8 --schedule wsd --steps 10 --out", tmp_path / "b")
    run(*toy(tmp_path / "planned", NOISY, "--schedule wsd --steps 10"))
    assert_identical(tmp_path / "b", tmp_path / "planned")


def test_the_same_command_resumes_it_and_it_branches_in_turn(parent, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = f"--branch {parent}@5 --lr 0.03 --batch-size 6"
    run(flags, "--out whole")
    run(flags, "--stop-at 5")
    run(flags, "--stop-at 9")
    run(flags)
    [default] = Path("runs").iterdir()
    assert default.name.startswith("a@5-")
    assert_identical(default, "whole")
    assert [curve("whole", "train/lr")[step] for step in (5, 6)] == [0.01, 0.03]
    assert [row for row in history("whole") if row[0] <= 5] == [row for row in history(parent) if row[0] <= 5]

    run("--branch whole@7 --out again")
    assert_identical("again", "whole")
    run("--branch whole@3 --lr 0.01 --batch-size 8 --out before")
    assert_identical("before", parent)

    capsys.readouterr()
    compare_command(["whole"])
    assert f"{parent}@5" in capsys.readouterr().out


OWN = """
def build_optimizer(model, cfg):
    return torch.optim.AdamW(model.parameters(), cfg.lr, weight_decay=cfg.weight_decay)

def build_scheduler(optimizer, total_steps, cfg):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
"""


@pytest.mark.parametrize("code", ["", OWN])
def test_a_new_rate_and_decay_reach_the_optimizer(tmp_path, code):
    flags = variant(tmp_path, code)
    run(*flags, "--steps 4")
    run(f"--branch {tmp_path}/run@0 --lr 0.02 --weight-decay 0.5 --out", tmp_path / "b")
    run(*flags, "--steps 4 --lr 0.02 --weight-decay 0.5 --out", tmp_path / "planned")
    assert_identical(tmp_path / "b", tmp_path / "planned")
    run(f"--branch {tmp_path}/run@2 --lr 0.02 --out", tmp_path / "c")
    assert curve(tmp_path / "c", "train/lr")[3] == curve(tmp_path / "planned", "train/lr")[3]


def test_its_best_weights_are_not_the_parents_later_ones(parent, tmp_path):
    result = run(f"--branch {parent}@8 --lr 1e-9 --out", tmp_path / "b")
    assert summary(parent)["best_step"] == 12 and result["val/loss"] != summary(parent)["val/loss"]
    assert run("--evaluate --out", tmp_path / "b")["val/loss"] == result["val/loss"]


@pytest.mark.parametrize(
    "flag", ["--seed 1", "--optimizer sgd", "--rows 22", "--odd-parameters", "--ema-decay 0", "--steps 7"]
)
def test_what_cannot_change_is_refused_by_name_and_leaves_nothing(parent, tmp_path, flag):
    with pytest.raises(ValueError, match=flag.split()[0]):
        run(f"--branch {parent}@8 {flag} --out", tmp_path / "b")
    assert list(tmp_path.iterdir()) == []


def test_an_option_that_makes_another_model_of_the_weights_is_refused_and_dropout_is_not(tmp_path):
    (tmp_path / "text.txt").write_text((ROOT / "README.md").read_text())
    small = "--width 8 --layers 1 --heads 1 --context 8 --steps 2 --eval-every 0 --new-tokens 1 --trackers none"
    run(small, "--data", tmp_path / "text.txt", "--out", tmp_path / "a")
    with pytest.raises(ValueError, match="cannot change --heads"):
        run(f"--branch {tmp_path}/a@1 --heads 2 --out", tmp_path / "b")
    assert run(f"--branch {tmp_path}/a@1 --dropout 0.1 --out", tmp_path / "b")["status"] == "finished"


@pytest.mark.parametrize(("point", "words"), [("@13", "only 12 updates"), ("", "such as runs/a@200")])
def test_a_point_that_does_not_exist_is_refused(parent, tmp_path, point, words):
    with pytest.raises(ValueError, match=words):
        run(*toy(tmp_path / "b"), f"--branch {parent}{point}")


def test_edited_code_branches_from_a_real_checkpoint_only(parent, tmp_path):
    script = edited(tmp_path, {"    probes_since_best: int = 0": "    probes_since_best: int = 0\n    mine: int = 0"})
    with pytest.raises(ValueError, match=r"cannot train forward.*\(8, 12\)"):
        run_script(script, f"--branch {parent}@9 --out", tmp_path / "b")
    run_script(script, f"--branch {parent}@8 --out", tmp_path / "b")
    assert json.loads((tmp_path / "b/config.json").read_text())["origin"]["edited"] == "train.py"


def test_it_says_so_if_training_forward_does_not_reproduce_the_parent(tmp_path):
    code = """
def run_batch(model, batch, cfg):
    return toy_task.run_batch(model, [batch[0], batch[1] + float(os.getenv("DRIFT", 0)), *batch[2:]], cfg)
"""
    run(*variant(tmp_path, code))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRIFT", "0.01")
        [warning] = run(f"--branch {tmp_path}/run@3 --out", tmp_path / "b")["warnings"]
    assert "did not reproduce the history" in warning and "from step 1 on" in warning


def test_a_branch_may_take_another_layout(tmp_path):
    run(*toy(tmp_path / "a", "--noise --micro-batch-size 4 --deterministic"))
    branch = ["--task", toy(tmp_path)[1], f"--branch {tmp_path}/a@3 --out"]
    launch_many(2, [[*branch, tmp_path / "b"], [*branch, tmp_path / "c", "--parallel fsdp"]])
    assert_identical(tmp_path / "b", tmp_path / "a")
    assert_close(weights(tmp_path / "c"), weights(tmp_path / "a"))


@pytest.mark.parametrize("release", ["format-2", "format-3"])
def test_a_run_of_an_older_format_branches(tmp_path, monkeypatch, release):
    stored = json.loads((ROOT / "tests" / release / "runs.json").read_text())["gpt"]
    shutil.copytree(ROOT / "tests" / release, tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/format-1-layouts", tmp_path / "layouts")
    monkeypatch.chdir(tmp_path)
    parent = Path("stopped", stored["folder"])
    for step in (1, *checkpoints(parent)):
        run(f"--branch {parent}@{step} --out b{step}")
        assert_close(weights(f"b{step}"), load_file("unbroken/gpt.safetensors"), 1e-4)
    run(f"--branch {parent}@{step} --weight-decay 5 --out decayed")
    assert weights("decayed")["head.weight"].norm() < weights(f"b{step}")["head.weight"].norm()


def test_load_reads_a_kept_checkpoint(parent, tmp_path):
    run(*toy(tmp_path / "short", NOISY, "--steps 8"))
    assert_close(trueloop.load(parent, step=8).model.state_dict(), weights(tmp_path / "short"), 0)
    with pytest.raises(ValueError, match="no checkpoint of step 7; it has 8, 12"):
        trueloop.load(parent, step=7)


def test_a_task_may_have_flags_of_those_names(tmp_path):
    code = "@dataclass\nclass Options(Options):\n    replay: int = 0\n    branch: str = ''\n    check: int = 0"
    flags = [*variant(tmp_path, code), "--replay 3 --branch left --check 2"]
    run(*flags, "--stop-at 2")
    assert run(*flags)["status"] == "finished"


BAD_ROW = """
def load_data(cfg):
    splits, meta = toy_task.load_data(cfg)
    splits["train"][170][2].mul_(1e4)
    return splits, meta
"""


@pytest.mark.parametrize("log_every", [1, 1000])
def test_a_spike_is_named_replayed_and_mended(tmp_path, capsys, log_every):
    out, flags = tmp_path / "run", f"--rows 200 --steps 25 --clip-norm 1 --log-every {log_every}"
    [warning] = run(*variant(tmp_path, BAD_ROW), flags)["warnings"]
    step = int(warning.partition("at update ")[2].partition(",")[0])
    assert f"--out {out} --replay {step}`" in warning

    before = files_of(out)
    found = run("--out", out, "--replay", step)
    assert files_of(out) == before
    assert max(found["rows"], key=found["rows"].get) == 170 and len(found["rows"]) == 8
    assert found["layers"].keys() == {"first", "blocks.0", "blocks.1", "blocks.2", "last"}
    command = capsys.readouterr().out.splitlines()[-1].partition(".py ")[2]
    assert command == f"--branch {out}@{step - 1} --skip-rows 170"
    assert run(command, "--out", tmp_path / "mended")["warnings"] == []


def test_a_skipped_update_is_traced_to_its_module(tmp_path, capsys):
    code = """
class Root(nn.Module):
    def forward(self, x):
        return (x + 50).sqrt()

def build_model(cfg, meta):
    return nn.Sequential(nn.Identity(), Root(), toy_task.build_model(cfg, meta))

def load_data(cfg):
    splits, meta = toy_task.load_data(cfg)
    splits["train"][4][1].fill_(-100)
    return splits, meta
"""
    [*_, warning] = run(*variant(tmp_path, code), "--steps 3 --lr 1e-4")["warnings"]
    found = run(warning.split("`")[1].partition(".py ")[2])
    assert found["not_finite"] == "1 (Root)"
    assert capsys.readouterr().out.endswith("--skip-rows 4\n")


def test_a_replay_on_two_processes_sees_the_rows_of_both(tmp_path):
    flags = [*variant(tmp_path, BAD_ROW), "--rows 171 --batch-size 171 --steps 2 --clip-norm 1 --parallel fsdp"]
    said = launch_many(2, [flags, [*flags[:4], "--replay 2"]]).stdout
    assert "--skip-rows 170\n" in said and "did not reproduce" not in said
