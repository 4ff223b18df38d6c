"""The same result on two and three real processes, under DDP, ZeRO and FSDP. Each count is launched once."""

import pytest
import reference
import torch
import toy_task
from helpers import (
    assert_close,
    assert_identical,
    batches_of,
    curve,
    history,
    launch_many,
    read_journal,
    run,
    summary,
    toy,
    weights,
)

LAYOUTS = ["ddp", "zero", "fsdp"]
EVERYTHING = "--odd-parameters --clip-norm 0.3 --ema-decay 0.9 --momentum 0.9 --weight-decay 0.1 --lr 0.01"
EVERYTHING += " --schedule cosine --warmup-steps 2"
NOISY = "--noise --batch-norm --optimizer adamw --momentum 0.9 --lr 0.01 --ema-decay 0.9 --log-every 2"
RELAY = f"{EVERYTHING} --optimizer muon --steps 12"

CASES = {f"plain-{layout}": f"--rows 17 --micro-batch-size 2 --parallel {layout}" for layout in LAYOUTS}
CASES |= {
    f"{optimizer}-{layout}": f"{EVERYTHING} --optimizer {optimizer} --micro-batch-size 2 --parallel {layout}"
    for optimizer in ("sgd", "adamw", "muon")
    for layout in LAYOUTS
}
CASES |= {f"nan-{layout}": f"--nan-rows 4 {NOISY} --parallel {layout}" for layout in LAYOUTS}
CASES |= {f"noisy-{layout}": f"{NOISY} --parallel {layout}" for layout in LAYOUTS}
CASES |= {f"held-out-{count}": f"--held-out {count}" for count in (1, 7)}
CASES |= {f"probes-{every}": f"--rows 17 {NOISY} --eval-every {every} --parallel fsdp" for every in (0, 1)}
CASES |= {f"stream-{kind}": f"--rows 7 --batch-size 3 --stream {kind}" for kind in ("shards", "own")}
CASES |= {"empty": "--micro-batch-size 1 --empty-rows " + ",".join(map(str, range(16)))}
CASES |= {"auto": "--odd-parameters --micro-batch-size auto --most-rows 2"}
CASES |= {"bf16-fsdp": "--mixed-precision bf16 --parallel fsdp", "fp16": "--mixed-precision fp16 --steps 12"}
RESUMED = [f"noisy-{layout}" for layout in LAYOUTS] + ["stream-shards", "stream-own", "auto", "fp16"]


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    return tmp_path_factory.mktemp("relay")


@pytest.fixture(scope="module", params=[2, 3])
def folder(request, tmp_path_factory, relay):
    """Where each of CASES has run on this many processes, and each of RESUMED once more with two stops."""
    folder, processes = tmp_path_factory.mktemp("layouts"), request.param
    cases = {name: flags for name, flags in CASES.items() if processes == 2 or name != "stream-own"}
    for name in cases:
        (folder / name).mkdir()
    runs = [toy(folder / name, flags, "--journal", folder / name) for name, flags in cases.items()]
    for name in cases.keys() & RESUMED:
        runs += [toy(folder / f"{name}-resumed", cases[name], stop) for stop in ("--stop-at 3", "--stop-at 5", "")]
    runs.append(toy(relay, RELAY, "--parallel fsdp --stop-at 4" if processes == 2 else "--parallel zero --stop-at 8"))
    launch_many(processes, runs, seconds=500)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_uneven_rows_match_the_reference(folder, tmp_path, layout):
    expected, losses = reference.sgd(batches_of(tmp_path / "rows", "--rows 17"), 17)
    assert_close(weights(folder / f"plain-{layout}"), expected, 1e-6)
    assert curve(folder / f"plain-{layout}", "train/loss") == pytest.approx(losses, rel=1e-5)


def test_processes_without_targets_weigh_nothing(folder, tmp_path):
    assert_close(weights(folder / "empty"), reference.sgd(batches_of(tmp_path / "rows"), empty=range(16))[0], 1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_every_optimizer_matches_one_process(folder, tmp_path, optimizer, layout):
    run(*toy(tmp_path, EVERYTHING, "--optimizer", optimizer))
    out = folder / f"{optimizer}-{layout}"
    assert_close(weights(out), weights(tmp_path))
    assert_close(weights(out, name="ema"), weights(tmp_path, name="ema"))
    ours, alone = ({row[:2]: row[2] for row in history(path)} for path in (out, tmp_path))
    assert ours == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nan_on_one_process_is_skipped_by_all(folder, tmp_path, layout):
    out = folder / f"nan-{layout}"
    assert summary(out)["train/skipped"] == sum(4 in batch for batch in batches_of(tmp_path / "rows")) > 0
    assert all(tensor.isfinite().all() for name in ("model", "ema") for tensor in weights(out, name=name).values())


@pytest.mark.parametrize("name", RESUMED)
def test_a_resume_is_bit_identical(folder, name):
    if not (folder / name).exists():
        pytest.skip("the toy task has streams of their own for two processes only")
    assert_identical(folder / name, folder / f"{name}-resumed")


def test_processes_draw_different_noise(folder):
    noises = [noise for rank in (0, 1) for noise, _ in read_journal(folder / "noisy-ddp", rank)]
    assert len(set(noises)) == len(noises) == 14


@pytest.mark.parametrize(("name", "count"), [("held-out-1", 1), ("held-out-7", 7), ("plain-fsdp", 9)])
def test_each_held_out_row_counts_once(folder, name, count):
    result = summary(folder / name)
    assert result["val/count"] == sum(int(row[3].sum()) for row in toy_task.make_rows(count, 2))
    assert result["val/loss"] == pytest.approx(reference.held_out_loss(weights(folder / name, "best"), count, 2))


def test_probes_never_change_sharded_training(folder):
    assert_close(weights(folder / "probes-0"), weights(folder / "probes-1"), 0)


def test_a_stream_of_uneven_shards_gives_each_row_once_a_pass(folder):
    expected, _ = reference.sgd([[0, 1, 2], [3, 4, 5], [6]] * 2 + [[0, 1, 2]], rows=7)
    assert_close(weights(folder / "stream-shards"), expected, 1e-6)


def test_streams_of_five_and_two_rows(folder):
    if not (folder / "stream-own").exists():
        pytest.skip("the toy task has streams of their own for two processes only")
    expected, _ = reference.sgd([[0, 1, 5], [2, 3, 6], [4]] * 2 + [[0, 1, 5]], rows=7)
    assert_close(weights(folder / "stream-own"), expected, 1e-6)


def test_all_back_off_together_and_the_result_stays(folder, tmp_path):
    assert_close(weights(folder / "auto"), reference.sgd(batches_of(tmp_path / "rows"), odd_parameters=True)[0], 1e-6)
    assert all(len(rows) <= 2 for _, rows in read_journal(folder / "auto")[1:])


def test_sharded_bf16_rounds_and_no_more(folder, tmp_path):
    expected, found = reference.sgd(batches_of(tmp_path / "rows"))[0], weights(folder / "bf16-fsdp")
    assert 1e-5 < max((found[name] - expected[name]).abs().max() for name in expected) < 5e-3


def test_each_process_has_a_log(folder):
    out = folder / "plain-ddp"
    assert len(list(out.glob("train*.log"))) == summary(out)["processes"]
    assert all("finished at step 7" in path.read_text() for path in out.glob("train*.log"))


def test_fsdp_on_two_then_zero_on_three_then_one_process(folder, relay, tmp_path):
    if summary(folder / "plain-ddp")["processes"] == 2:
        assert summary(relay)["step"] == 4
        return
    assert summary(relay)["step"] == 8
    run(*toy(relay, RELAY))
    run(*toy(tmp_path, RELAY))
    assert_close(weights(relay), weights(tmp_path), 1e-4)
    assert_close(weights(relay, name="ema"), weights(tmp_path, name="ema"), 1e-4)
    assert torch.equal(weights(relay)["blocks.0.weight"], weights(relay)["blocks.1.weight"])
