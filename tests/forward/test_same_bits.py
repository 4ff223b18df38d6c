"""Micro-batches belong to the run: one model on any number of processes, and under --deterministic the same bits."""

import json
import math
import signal
import sys
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
import torch
import toy_task
from helpers import (
    TRAIN,
    assert_close,
    assert_identical,
    checkpoints,
    curve,
    environment,
    error_lines,
    finish,
    free_port,
    launch_many,
    on_ranks,
    read_journal,
    run,
    started,
    summary,
    toy,
    wait_until,
    weights,
    words,
)
from torch.utils.data import default_collate

from trueloop import reseed
from trueloop.forward.ordered import OrderedSum

NOISY = "--noise --batch-norm --rows 29 --batch-size 12 --steps 6 --checkpoint-every 0"
FULL = f"{NOISY} --optimizer muon --lr 0.01 --momentum 0.9 --clip-norm 0.5 --ema-decay 0.9 --bn-batches 2"
FULL += " --odd-parameters --nan-rows 4 --log-every 2"
SAME_BITS = {
    "plain": f"{NOISY} --micro-batch-size 3",  # four pieces, and two in an epoch's last batch
    "full": f"{FULL} --micro-batch-size 2",  # six pieces, and three
    "zero": f"{FULL} --micro-batch-size 2 --parallel zero",
    "fp16": f"{NOISY} --micro-batch-size 3 --mixed-precision fp16 --steps 12",
    "coupled": f"{NOISY} --micro-batch-size 3 --task {{coupled}}",
    "spectral": f"{NOISY} --micro-batch-size 3 --task {{spectral}}",
    "idle": f"{NOISY} --micro-batch-size 6",
}
TASKS = {
    "coupled": """
def run_batch(model, batch, cfg):
    return {"guess": model(batch[1]), "wanted": batch[2]}
def batch_loss(outputs, cfg):
    logits = outputs["guess"] @ outputs["wanted"].T / 50
    return {"loss": (-logits.log_softmax(1).diag().sum(), 0.37 * len(logits))}
""",
    "spectral": """
def build_model(cfg, meta):
    model = toy_task.build_model(cfg, meta)
    nn.utils.parametrizations.spectral_norm(model.blocks[2])
    return model
""",
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bits")
    for name, code in TASKS.items():
        (folder / f"{name}.py").write_text(f"import toy_task\nfrom toy_task import *\n{code}")
    files = {name: folder / f"{name}.py" for name in TASKS}
    for count, stop in ((2, "--stop-at 2"), (1, "--stop-at 3"), (3, "--stop-at 4"), (4, "")):
        names = SAME_BITS if count in (1, 4) else ["plain", "full", "zero"]
        runs = [toy(folder / f"{name}-{count}", SAME_BITS[name].format(**files), "--deterministic") for name in names]
        runs += [toy(folder / "moved", SAME_BITS["full"], "--deterministic", stop)]
        layouts = ["ddp", "fsdp"] if count in (2, 3) else []
        runs += [toy(folder / f"{layout}-{count}", SAME_BITS["plain"], "--parallel", layout) for layout in layouts]
        launch_many(count, runs)
    return folder


def plain_reference():
    """SGD on four pieces a batch, each with its own noise and from the same running statistics."""
    torch.manual_seed(0)
    model, rows = toy_task.Model(noise=True, batch_norm=True), toy_task.Augmented(toy_task.make_rows(29, 1))
    for step in range(6):
        epoch, index = divmod(step, 3)
        numbers = np.random.default_rng([0, epoch]).permutation(29)[12 * index :][:12]
        count = math.ceil(len(numbers) / 3)
        start, moved, loss, targets = dict(model.norm.named_buffers()), [], 0, 0
        for piece in range(count):
            reseed(0, "data", step, piece)
            chosen = numbers[len(numbers) * piece // count : len(numbers) * (piece + 1) // count]
            _, inputs, wanted, mask = default_collate([rows[number] for number in chosen])
            reseed(0, "train", step, piece)
            model.norm._buffers.update({name: buffer.clone() for name, buffer in start.items()})
            loss += ((model(inputs + toy_task.any_noise()) - wanted) * mask).square().sum()
            targets += mask.sum()
            moved.append(dict(model.norm.named_buffers()))
        model.zero_grad()
        (loss / targets).backward()
        torch.optim.SGD(model.parameters(), 0.05).step()
        model.norm._buffers.update(
            {name: (sum(each[name] for each in moved) / count).to(start[name]) for name in start}
        )
    return model.state_dict()


@pytest.mark.parametrize("name", ["plain-1", "ddp-2", "ddp-3", "fsdp-2", "fsdp-3"])
def test_with_noise_and_batch_norm_any_layout_gives_the_plain_reference(out, name):
    assert_close(weights(out / name), plain_reference(), 2e-6)


@pytest.mark.parametrize("name", SAME_BITS)
def test_deterministic_gives_the_same_bits_on_any_number_of_processes(out, name):
    others = list(out.glob(f"{name}-[234]"))
    assert others
    for other in others:
        assert_identical(other, out / f"{name}-1")


def test_and_across_moves_between_them(out):
    assert_identical(out / "moved", out / "full-1")
    assert_identical(out / "zero-4", out / "full-1")
    assert_close(weights(out / "moved", name="ema"), weights(out / "full-1", name="ema"), 0)


def test_the_ordered_sum_holds_logarithmically_many_gradients(tmp_path, monkeypatch):
    add, held = OrderedSum.add_siblings, []
    monkeypatch.setattr(OrderedSum, "add_siblings", lambda self, *args: held.append(len(self.sums)) or add(self, *args))
    run(*toy(tmp_path, "--rows 64 --batch-size 64 --micro-batch-size 1 --steps 1 --deterministic"))
    assert max(held) == math.log2(64) + 1


def sizes_in(journal):
    return [len(rows) for _, rows in read_journal(journal)]


def test_a_run_that_moves_keeps_its_pieces(tmp_path, capsys):
    flags = f"{NOISY} --rows 24 --gradient-accumulation-steps 2"
    launch_many(2, [toy(tmp_path / "whole", flags), toy(tmp_path / "moved", flags, "--stop-at 3")])
    run(*toy(tmp_path / "moved", flags, "--journal", tmp_path))
    assert sizes_in(tmp_path) == [3] * 12
    assert_close(weights(tmp_path / "moved"), weights(tmp_path / "whole"), 2e-6)
    said = capsys.readouterr().out
    assert "with BatchNorm over micro-batches of 3" in said and "cut anew" not in said
    assert json.loads((tmp_path / "moved/config.json").read_text())["micro_batches"] == 4


def test_too_few_pieces_are_cut_anew_but_under_batch_norm_only_when_asked(tmp_path):
    run(*toy(tmp_path / "plain", "--stop-at 3"))
    run(*toy(tmp_path / "norm", "--stop-at 3 --batch-norm"))
    refused = on_ranks(2, TRAIN, *toy(tmp_path / "norm", "--batch-norm"))
    assert "BatchNorm" in error_lines(refused)[0] and error_lines(refused)[0].endswith("--micro-batch-size 4")
    assert summary(tmp_path / "norm")["step"] == 3
    said = launch_many(2, [toy(tmp_path / "plain"), toy(tmp_path / "norm", "--batch-norm --micro-batch-size 4")]).stdout
    assert said.count("2 processes cannot share 1 micro-batch, so a batch is cut anew") == 1


def test_pieces_that_do_not_fit_after_a_move_are_cut_anew_but_not_under_batch_norm(tmp_path, capsys):
    launch_many(2, [toy(tmp_path / "plain", "--stop-at 3"), toy(tmp_path / "norm", "--stop-at 3 --batch-norm")])
    run(*toy(tmp_path / "plain", "--most-rows 2"))
    assert capsys.readouterr().out.count("out of memory with 4 rows a micro-batch, so a batch is cut anew") == 1
    run(*toy(tmp_path / "whole"))
    assert_close(weights(tmp_path / "plain"), weights(tmp_path / "whole"), 1e-6)
    with pytest.raises(ValueError, match=r"out of memory.*BatchNorm.*--micro-batch-size 2"):
        run(*toy(tmp_path / "norm", "--batch-norm --most-rows 2"))


def test_under_batch_norm_a_finished_run_is_not_the_result_of_another_size(tmp_path):
    run(*toy(tmp_path, "--batch-norm --micro-batch-size 4"))
    with pytest.raises(ValueError, match="BatchNorm and --micro-batch-size 4, not 2"):
        run(*toy(tmp_path, "--batch-norm --micro-batch-size 2"))


def test_an_elastic_run_loses_a_machine_takes_it_back_and_ends_with_the_same_bits(tmp_path):
    out = tmp_path / "elastic"
    flags = words(*toy(out, SAME_BITS["full"], "--deterministic --threads 1 --steps 40 --checkpoint-every 2"))
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "1:2", "--nproc-per-node", "1"]
    agent += f"--max-restarts 3 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --rdzv-id a".split()
    agent += ["--local-addr", "127.0.0.1", "--rdzv-conf"]
    timing = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5"
    slow = tmp_path / "slow"  # while it is there, so that the run outlasts the changes on any machine
    (tmp_path / "task.py").write_text(
        "import toy_task\nfrom toy_task import *\ndef run_batch(model, batch, cfg):\n"
        f"    time.sleep(0.3 * (model.training and os.path.exists({str(slow)!r})))\n"
        "    return toy_task.run_batch(model, batch, cfg)"
    )
    slow.touch()
    command = [TRAIN, *flags, "--task", tmp_path / "task.py"]
    env = {"env": environment(PYTHONPATH=TRAIN.parent / "tests", TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1)}

    def trains_on(count, host):
        def counts():
            lines = (out / "train.log").read_text().split("training on ")[1:] if (out / "train.log").exists() else []
            return [int(line[0]) for line in lines]

        wait_until(lambda: counts()[-1:] == [count], host, 180)
        before = max(checkpoints(out), default=0)
        wait_until(lambda: max(checkpoints(out), default=0) > before, host)

    with ExitStack() as stack:
        host = stack.enter_context(started([*agent, f"{timing},is_host=1", *command], **env))
        guest = stack.enter_context(started([*agent, f"{timing},is_host=0", *command], **env))
        trains_on(2, host)
        for process in [*psutil.Process(guest.pid).children(recursive=True), guest]:
            process.send_signal(signal.SIGKILL)
        trains_on(1, host)
        guest = stack.enter_context(started([*agent, f"{timing},is_host=0", *command], **env))
        trains_on(2, host)
        slow.unlink()
        assert [finish(each).returncode for each in (host, guest)] == [0, 0]
    assert (summary(out)["processes"], summary(out)["status"]) == (2, "finished")
    run(*flags, "--out", tmp_path / "unbroken")
    assert_identical(out, tmp_path / "unbroken")
    assert len(curve(out, "train/rows")) == 20
