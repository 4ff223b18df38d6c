"""--check finds wrong edits, names the way and the cure, and raises no false alarm."""

import sys

import pytest
from devices import variant
from helpers import TOY, TRAIN, edited, environment, error_lines, execute, launch, run, run_script, toy, words

pytestmark = pytest.mark.usefixtures("quick_check")

STEP = "        optimizer.step()\n"
BEFORE_LOOP = "    resumed = load_checkpoint(folder, state)\n"
PROBED = "        history.show(scores)\n"


def each_gradient(change):
    return {STEP: f"        for weight in model.parameters():\n            weight.grad {change}\n{STEP}"}


def with_local(line, edit):
    return {BEFORE_LOOP: f"    {line}\n{BEFORE_LOOP}"} | edit


WRONG = {
    "the clock": ("again", each_gradient("*= 1 + __import__('time').time_ns() % 997 / 1e4")),
    "a generator without a seed": ("again", each_gradient("*= np.random.default_rng().uniform(0.9, 1)")),
    "a counter outside the state": (
        "resume",
        with_local("calls = []", each_gradient("/= calls.append(1) or len(calls)")),
    ),
    "a generator of its own": (
        "resume",
        with_local("own = np.random.default_rng(0)", each_gradient("*= own.uniform(0.9, 1)")),
    ),
    "a second optimizer outside the state": (
        "resume",
        with_local("second = torch.optim.Adam(model.last.parameters())", {STEP: f"{STEP}        second.step()\n"}),
    ),
    "a model left in eval()": ("probes", {PROBED: f"{PROBED}        model.eval()\n"}),
    "a batch taken in a probe": ("probes", {PROBED: f"{PROBED}        batches.take(1)\n"}),
    "one process's loss": ("processes", each_gradient("*= totals['loss'][0].detach() / totals['loss'][1]")),
    "a rate by the processes": ("processes", each_gradient("*= accelerator.num_processes")),
    "a step on the main process alone": (
        "processes",
        {STEP: f"{STEP}        model.last.bias.data *= 0.9 if accelerator.is_main_process else 1\n"},
    ),
    "a mean of means": (
        "cut",
        {'pairs["loss"][0] * len(batch)': 'pairs["loss"][0] / pairs["loss"][1]', "totals.mean_count()": "1"},
    ),
    "a decay for each micro-batch": (
        "cut",
        {
            "        totals.add(pairs, micro_batch)\n    forward": "        totals.add(pairs, micro_batch)\n"
            "        forward.model.last.bias.data *= 0.9\n    forward"
        },
    ),
}


def lines_of(text):
    found = [line.split(maxsplit=1) for line in text.splitlines()]
    return {line[0]: line[1] for line in found if line and line[0] in ("again", "probes", "resume", "processes", "cut")}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_edit_fails_in_its_way(tmp_path, capsys, name):
    way, edit = WRONG[name]
    noise = "--noise" if "eval()" in name else ""
    with pytest.raises(ValueError, match=f"--check failed in .*{way}"):
        run_script(edited(tmp_path, edit), "--task", TOY, noise, "--check 4")
    lines = lines_of(capsys.readouterr().out)
    assert lines[way].startswith("FAILED") and "update " in lines[way]
    assert way == "again" or lines["again"] == "ok"
    assert way != "resume" or ("model/" in lines[way] and "update 3" in lines[way] and "in `state`" in lines[way])


def test_an_edit_that_acts_late_needs_more_updates(tmp_path):
    script = edited(tmp_path, each_gradient("*= accelerator.num_processes if progress.step == 6 else 1"))
    assert set(run_script(script, "--task", TOY, "--check").values()) == {"ok"}
    with pytest.raises(ValueError, match=r"failed in processes$"):
        run_script(script, "--task", TOY, "--check 7")


@pytest.mark.parametrize(
    ("flags", "skipped"),
    [
        ("--optimizer muon --odd-parameters --ema-decay 0.9 --mixed-precision bf16 --warmup-steps 5", {}),
        ("--optimizer adamw --batch-norm --batch-size 21 --micro-batch-size 14", {"cut": "BatchNorm"}),
        ("--noise --parallel fsdp --schedule plateau", {"cut": "noise", "probes": "follows the probes"}),
        ("--stream generator --nan-rows 9 --patience 1 --parallel zero", {}),
    ],
)
def test_sound_runs_pass_or_skip_with_the_reason(tmp_path, flags, skipped):
    lines = run(*toy(tmp_path / "run", flags, "--check"))
    assert {way for way, line in lines.items() if line != "ok"} == skipped.keys()
    assert all(reason in lines[way] for way, reason in skipped.items())
    assert list(tmp_path.iterdir()) == []


def test_a_gradient_that_is_only_rounding_raises_no_alarm(tmp_path):
    code = """
def run_batch(model, batch, cfg):
    centred = model(batch[1]).log_softmax(1) + model.blocks[0].bias.sum()
    return {"loss": ((centred - centred.mean(1, True) - batch[2]).square().sum(), len(centred))}

def build_model(cfg, meta):
    model = toy_task.build_model(cfg, meta)
    model.blocks[0].forward = lambda x: x
    return model
"""
    assert set(run(*variant(tmp_path, code), "--optimizer adamw --check").values()) == {"ok"}


def test_as_a_command_it_sees_the_order_of_a_set_and_leaves_nothing(tmp_path):
    code = """
def load_data(cfg):
    splits, meta = toy_task.load_data(cfg)
    middle = [splits["train"][int(row)] for row in set(map(str, range(1, 20)))]
    return splits | {"train": [splits["train"][0], *middle, splits["train"][20]]}, meta
"""
    flags = words(*variant(tmp_path, code)[:2], "--trackers tensorboard --check")
    variables = environment(PYTHONPATH=TOY.parent)
    variables.pop("PYTHONHASHSEED", None)
    result = execute([sys.executable, TRAIN, *flags], cwd=tmp_path, env=variables, cold=True)
    assert result.returncode == 1 and error_lines(result) == ["error: --check failed in again"]
    assert "sort each set" in lines_of(result.stdout)["again"]
    assert {path.name for path in tmp_path.iterdir()} <= {"task.py", "__pycache__"}


def test_under_a_launcher_one_process_checks(tmp_path):
    result = launch(2, "--task", TOY, "--check 2", cwd=tmp_path, cold=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split().count("ok") == 5
