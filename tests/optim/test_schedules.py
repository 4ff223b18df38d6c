import pytest
import torch
from helpers import curve, run, scripted, toy


def rates(out, *flags):
    """The rate of the update that follows t updates, by t."""
    run(*toy(out, "--eval-every 0 --trackers none", *flags))
    return [rate for _, rate in sorted(curve(out, "train/lr").items())]


def torch_rates(make_scheduler, arguments):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    scheduler, found = make_scheduler(optimizer), []
    for argument in arguments:
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(*argument)
    return found


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("step --milestones 20 30 --gamma 0.5", [0.0208, 0.1, 0.1, 0.05, 0.025]),
        ("cosine", [0.0208, 0.1, 0.095097959, 0.0394852138, 0.00119927245]),
        ("cosine-step", [0.0208, 0.125, 0.125, 0.03125, 0.0009765625]),
        ("linear", [0.0208, 0.1, 0.0858571429, 0.0434285714, 0.00382857143]),
        ("constant", [0.0208, 0.1, 0.1, 0.1, 0.1]),
        ("wsd --decay-share 0.5", [0.0208, 0.1, 0.1, 0.07525, 0.00595]),
    ],
)
def test_known_rates(tmp_path, schedule, expected):
    found = rates(tmp_path, "--steps 40 --lr 0.1 --final-lr 0.001 --warmup-steps 5 --schedule", schedule)
    assert [found[t] for t in (1, 5, 10, 25, 39)] == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("steps", [2, 7, 40])
def test_onecycle_is_torchs(tmp_path, steps):
    expected = torch_rates(lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=steps), [()] * steps)
    assert rates(tmp_path, f"--steps {steps} --lr 0.1 --schedule onecycle") == pytest.approx(expected)


def test_plateau_is_torchs_and_survives_a_stop(tmp_path):
    scores = [5, 4, 4, 3.9999, 4.1, 3, 3, 3, 3, 3, 3, 2, 2.5, 2.5, 2.5]
    flags = [*scripted(tmp_path, scores), "--out", tmp_path, "--steps 14 --lr 0.1 --monitor error"]
    flags.append("--schedule plateau --plateau-patience 1 --gamma 0.5 --final-lr 0.01")
    run(*flags, "--stop-at 8")
    run(*flags)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
    expected = torch_rates(lambda o: plateau(o, factor=0.5, patience=1, min_lr=0.01), [(s,) for s in scores])
    assert list(curve(tmp_path, "train/lr").values()) == pytest.approx(expected[1:])
    assert len(set(expected)) == 5


def test_a_rate_moved_by_epoch(tmp_path):
    found = rates(tmp_path, "--epochs 4 --lr 0.1 --schedule linear --schedule-unit epoch")
    assert found == pytest.approx([0.1] * 3 + [0.075] * 3 + [0.05] * 3 + [0.025] * 3)


def test_a_warm_up_as_a_share_of_the_run(tmp_path):
    assert rates(tmp_path, "--steps 8 --lr 0.1 --warmup-steps 0.25")[:4] == pytest.approx([0, 0.05, 0.1, 0.1])


def test_a_tasks_own_optimizer_and_schedule(tmp_path):
    (tmp_path / "task.py").write_text(
        "from toy_task import *\n"
        "def build_optimizer(model, cfg): return torch.optim.RMSprop(model.parameters(), cfg.lr)\n"
        "def learning_rate(step, total, cfg): return 0.01 / (1 + step)\n"
    )
    assert rates(tmp_path, "--steps 2 --task", tmp_path / "task.py") == [0.01, 0.005]
    with pytest.raises(ValueError, match="--optimizer needs"):
        run("--optimizer muon --task", tmp_path / "task.py")
