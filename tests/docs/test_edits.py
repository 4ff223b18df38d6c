"""Each recipe of docs/edits.md, applied to train.py as it stands there."""

import re

import pytest
import reference
from helpers import (
    ROOT,
    assert_close,
    assert_identical,
    batches_of,
    curve,
    edited,
    history,
    launch_many,
    run,
    run_script,
    toy,
    weights,
)
from toy_task import make_rows

PAGE = (ROOT / "docs/edits.md").read_text()
RECIPES = dict(re.findall(r"^## (.*)\n(?:(?!\n## )[^`]|`(?!``))*```diff\n((?:.*\n)*?)```", PAGE, re.MULTILINE))
GPT = "--width 8 --layers 1 --heads 1 --context 8 --batch-size 6 --steps 8 --eval-every 4 --optimizer sgd --lr 0.3"
GPT += " --trackers none --checkpoint-every 0 --preview-every 9 --clip-norm 0.5"


def patched(folder, diff):
    changes = {}
    for hunk in diff.split("...\n"):
        lines = hunk.splitlines(keepends=True)
        changes["".join(line[1:] for line in lines if line[0] in " -")] = "".join(
            line[1:] for line in lines if line[0] in " +"
        )
    return edited(folder, changes)


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    text = tmp_path_factory.mktemp("text") / "sums.txt"
    text.write_text("".join(f"{n} times two is {2 * n}.\n" for n in range(40)))
    return [GPT, "--data", text, "--out"]


@pytest.fixture(scope="module")
def unedited(tmp_path_factory, flags):
    run(*flags, out := tmp_path_factory.mktemp("unedited"))
    return out


def test_the_page_has_all_seven():
    assert len(RECIPES) == 7


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_one_result_on_one_process_on_two_and_after_a_resume(tmp_path, flags, unedited, name):
    script = patched(tmp_path, RECIPES[name])
    for out, stop in (("whole", ""), ("broken", "--stop-at 5"), ("broken", "")):
        run_script(script, *flags, tmp_path / out, stop)
    assert_identical(tmp_path / "broken", tmp_path / "whole")
    assert history(tmp_path / "whole") != history(unedited)
    launch_many(2, [[*flags, tmp_path / "two", stop] for stop in ("--stop-at 5", "")], script)
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "whole"))
    two, one = ({row[:2]: row[2] for row in history(tmp_path / out)} for out in ("two", "whole"))
    assert two == pytest.approx(one, rel=1e-4, abs=1e-7)


@pytest.mark.parametrize(
    "layout", ["--micro-batch-size 3", "--parallel fsdp", "--deterministic", "--mixed-precision fp16"]
)
def test_before_the_clip_grad_is_the_gradient_of_the_mean_loss(tmp_path, layout):
    [first] = batches_of(tmp_path / "rows", "--steps 1")
    model = reference.first_model()
    reference.mean_loss(model, [make_rows(21, 1)[row] for row in first]).backward()
    line = "        grad_norm = optimizer.clip"
    log = '        accelerator.log({"mine": model.last.weight.grad.norm()}, step=progress.step)\n'
    script = edited(tmp_path, {line: log + line})
    launch_many(2, [toy(tmp_path / "run", "--steps 9 --clip-norm 0.01", layout)], script)
    found = list(curve(tmp_path / "run", "mine").values())
    if "fp16" in layout:  # whose first updates overflow, and so leave the weights as they were
        assert any(0.3 < value / model.last.weight.grad.norm() < 3 for value in found)
    else:
        assert found[0] == pytest.approx(model.last.weight.grad.norm().item(), rel=1e-5)


ODD_STATE = """
    class Odd:
        def __init__(self):
            self.saved = {"seen": [], 3: (torch.zeros(2), {"a/b": None}), "names": set(), "empty": {}}
        def state_dict(self):
            return self.saved
        def load_state_dict(self, saved):
            self.saved = saved
    odd = state["odd"] = Odd()
    resumed = load"""
USE = """        odd.saved["seen"].append(torch.rand(1 + progress.step))
        odd.saved[3][0].add_(1)
        odd.saved["names"].add(f"step {progress.step}")
        total = torch.cat([*odd.saved["seen"], odd.saved[3][0]]).sum() + len(odd.saved["names"]) + len(odd.saved)
        accelerator.log({"odd": total})
        ema.update("""


def test_any_object_is_resumed_by_one_line_on_another_layout(tmp_path):
    script = edited(tmp_path, {"\n    resumed = load": ODD_STATE, "        ema.update(": USE})
    run_script(script, *toy(tmp_path / "whole"))
    launch_many(2, [toy(tmp_path / "broken", "--stop-at 4")], script)
    run_script(script, *toy(tmp_path / "broken"))
    assert curve(tmp_path / "broken", "odd") == curve(tmp_path / "whole", "odd") != {}


def test_a_factor_on_the_loss_counts_under_auto_too(tmp_path):
    script = edited(tmp_path, {'pairs["loss"][0] * len(batch)': '0.5 * pairs["loss"][0] * len(batch)'})
    run_script(script, *toy(tmp_path / "run", "--micro-batch-size auto --most-rows 3"))
    assert_close(weights(tmp_path / "run"), reference.sgd(batches_of(tmp_path / "rows"), lr=0.025)[0], 1e-6)


def test_stepping_a_weight_outside_the_model_is_refused(tmp_path):
    (tmp_path / "task.py").write_text(
        "from toy_task import *\nshift = nn.Parameter(torch.zeros(1))\ndef run_batch(model, batch, cfg):\n"
        "    return dict(loss=((model(batch[1]) + shift).square().sum(), len(batch[1])))"
    )
    script = edited(tmp_path, {"        optimizer.step()\n": "        torch.optim.SGD([task.shift]).step()\n"})
    with pytest.raises(ValueError, match="SGD optimizer steps a weight that is not the model's"):
        run_script(script, "--task", tmp_path / "task.py", "--out", tmp_path / "run")


def test_a_scheduler_of_torch_takes_the_optimizer(tmp_path):
    ours = "Scheduler(optimizer, scheduled_rate, task, cfg)"
    script = edited(tmp_path, {ours: "torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)"})
    for stop in ("--stop-at 2", ""):
        run_script(script, *toy(tmp_path / "run", "--steps 4 --eval-every 0", stop))
    assert list(curve(tmp_path / "run", "train/lr").values()) == [0.05, 0.025, 0.0125, 0.00625]
