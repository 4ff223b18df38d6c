import pytest
import reference
import toy_task
from helpers import TOY, assert_close, curve, run, scripted, summary, toy, weights


@pytest.mark.parametrize("count", [1, 7, 9])
def test_final_scores_count_each_row_once(tmp_path, count):
    result = run(*toy(tmp_path, f"--held-out {count} --micro-batch-size 3"))
    for split, seed in (("val", 2), ("test", 3)):
        assert result[f"{split}/count"] == sum(int(row[3].sum()) for row in toy_task.make_rows(count, seed))
        assert result[f"{split}/loss"] == pytest.approx(reference.held_out_loss(weights(tmp_path, "best"), count, seed))


def test_probes_never_change_training(tmp_path):
    for every in (0, 1, 7):
        run(*toy(tmp_path / str(every), f"--steps 15 --noise --batch-norm --ema-decay 0.9 --eval-every {every}"))
    assert [list(curve(tmp_path / name, "val/loss")) for name in "07"] == [[], [0, 7, 14, 15]]
    for name in "17":
        assert_close(weights(tmp_path / name), weights(tmp_path / "0"), 0)


def test_probes_score_fixed_rows_and_the_end_scores_all(tmp_path):
    result = run(*toy(tmp_path, "--held-out 40 --probe-rows 5"))
    [probed] = set(curve(tmp_path, "val/number").values())
    assert result["val/number"] == 19.5 != probed


def test_with_epochs_a_probe_follows_each(tmp_path):
    task = tmp_path / "task.py"
    task.write_text("from toy_task import *\nDEFAULTS = {'batch_size': 8, 'eval_every': 2}")
    run("--task", task, "--out", tmp_path, "--epochs 3")
    assert list(curve(tmp_path, "val/loss")) == list(curve(tmp_path, "test/loss")) == [0, 3, 6, 9]


@pytest.mark.parametrize("monitor", ["error", "val/accuracy", "oddity --monitor-mode min"])
def test_the_best_weights_pass_over_nan(tmp_path, monitor):
    nan = float("nan")
    run(*scripted(tmp_path, [nan, 1, nan, 0.5, 0.7]), "--out", tmp_path / "run", "--steps 4 --monitor", monitor)
    assert weights(tmp_path / "run", "best")["updates"] == 3


def test_a_metric_of_unknown_direction_is_not_guessed(tmp_path):
    with pytest.raises(ValueError, match="--monitor-mode"):
        run(*scripted(tmp_path, [1]), "--out", tmp_path, "--monitor oddity")


def test_patience_and_the_best_score_survive_a_stop_and_a_move(tmp_path):
    flags = [*scripted(tmp_path, [3, 2, 1, 1.5, 1.2, 1.1, 0]), "--monitor error --patience 3 --steps 20"]
    run(*flags, "--out", tmp_path / "here", "--stop-at 4")
    (tmp_path / "here").rename(tmp_path / "there")
    result = run(*flags, "--out", tmp_path / "there")
    assert (result["status"], result["step"]) == ("early-stopped", 5)
    assert weights(tmp_path / "there", "best")["updates"] == 2


@pytest.mark.parametrize("splits", ["train", "train,val", "train,test"])
def test_held_out_splits_are_optional(tmp_path, splits):
    result = run(*toy(tmp_path, "--splits", splits))
    assert {name.split("/")[0] for name in result if name.endswith("/count")} == set(splits.split(","))
    assert weights(tmp_path, "best").keys() == weights(tmp_path).keys()


def test_a_held_out_split_without_targets_is_an_error(tmp_path):
    task = tmp_path / "task.py"
    rows = "{'train': make_rows(9, 1), 'val': [(n, x, y, mask & False) for n, x, y, mask in make_rows(3, 1)]}"
    task.write_text(f"from toy_task import *\ndef load_data(cfg): return {rows}, {{}}")
    with pytest.raises(ValueError, match="val rows that were scored hold no targets"):
        run("--task", task, "--out", tmp_path)


def test_evaluate_needs_only_the_folder_and_leaves_it_alone(tmp_path):
    run(*toy(tmp_path, "--held-out 7 --batch-norm"))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    scores = run("--evaluate --out", tmp_path)
    assert scores == {name: value for name, value in summary(tmp_path).items() if name.startswith(("val", "test"))}
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match="--lr cannot change a trained run"):
        run("--evaluate --lr 0.3 --out", tmp_path, "--task", TOY)


def test_after_a_change_of_probe_rows_the_best_weights_are_compared_on_the_new_rows(tmp_path):
    source = "import toy_task\nfrom toy_task import *\ndef run_batch(model, batch, cfg):\n"
    source += "    pairs = toy_task.run_batch(model, batch, cfg)\n"
    source += "    return pairs | {'error': (pairs['loss'][0] * (cfg.probe_rows or 100), pairs['loss'][1])}"
    (tmp_path / "task.py").write_text(source)
    flags = ["--task", tmp_path / "task.py", "--out", tmp_path / "run", "--monitor error --steps 9"]
    run(*flags, "--probe-rows 8 --stop-at 4")
    assert run(*flags, "--probe-rows 0")["best_step"] == 9
