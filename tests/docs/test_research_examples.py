"""examples/grpo.py, moe.py and spike.py, and a task's on_first_weights."""

import pytest
import torch
from devices import variant
from helpers import ROOT, assert_close, assert_identical, curve, launch_many, run, summary, weights

import trueloop

GRPO, MOE, SPIKE = (["--trackers none --task", ROOT / f"examples/{name}.py"] for name in ("grpo", "moe", "spike"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("grpo")
    run(*GRPO, "--steps 120 --schedule constant --eval-every 120 --out", out)
    return out


def test_grpo_raises_the_reward(trained):
    assert summary(trained)["val/reward"] > curve(trained, "val/reward")[0] + 0.3
    assert summary(trained)["warnings"] == []
    assert len((ROOT / "examples/grpo.py").read_text().splitlines()) < 120


def test_the_reference_is_the_warm_start_also_after_a_resume_and_under_evaluate(trained, tmp_path):
    flags = [*GRPO, "--steps 6 --eval-every 3 --init-from", trained, "--out"]
    run(*flags, tmp_path / "whole")
    run(*flags, tmp_path / "broken", "--stop-at 3")
    run(*flags, tmp_path / "broken")
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    divergence = curve(tmp_path / "whole", "val/kl")
    assert divergence[0] == 0 < divergence[6] < 0.3
    assert run("--evaluate --use final --out", tmp_path / "whole")["val/kl"] == divergence[6]
    assert_close(trueloop.load(tmp_path / "whole").cfg.reference.state_dict(), weights(trained, "best"), 0)


def test_a_copy_that_build_model_made_is_warned_of_under_a_warm_start(tmp_path):
    code = """
import copy
def build_model(cfg, meta):
    model = toy_task.build_model(cfg, meta)
    cfg.reference = copy.deepcopy(model)
    return model
"""
    flags = variant(tmp_path, code)
    assert run(*flags)["warnings"] == []
    [warning, *_] = run(*flags, "--init-from", tmp_path / "run", "--out", tmp_path / "next")["warnings"]
    assert "make it in on_first_weights" in warning


def test_the_experts_balance_is_the_same_on_any_layout(tmp_path):
    flags = [*MOE, "--steps 5 --optimizer sgd --balance 5 --eval-every 5 --out"]
    run(*flags, tmp_path / "whole")
    run(*flags, tmp_path / "unbalanced", "--balance 0")
    layouts = {"ddp": "--micro-batch-size 10", "fsdp": "--parallel fsdp"}
    launch_many(2, [[*flags, tmp_path / name, layout] for name, layout in layouts.items()])
    for name in layouts:
        assert_close(weights(tmp_path / name), weights(tmp_path / "whole"), 1e-6)
    assert not torch.allclose(*(weights(tmp_path / name)["router.bias"] for name in ("whole", "unbalanced")), atol=1e-4)


def test_the_page_on_debugging_tells_what_its_commands_print(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/debugging.md").read_text()
    spiked = run(*SPIKE, "--out runs/spike")
    replay = spiked["warnings"][0].split("`")[1].partition(".py ")[2]
    run(replay)
    branch = capsys.readouterr().out.splitlines()[-1].partition(".py ")[2]
    assert replay in page and branch in page
    mended = run(branch, "--out runs/mended")
    assert mended["warnings"] == []
    assert curve("runs/mended", "val/loss")[400] < curve("runs/spike", "val/loss")[400] / 2
