"""Kill a two-process run at random moments, and flip a byte now and then; it must end as an unbroken one does.

`make soak` kills 100 times.
"""

import multiprocessing
import os
import random
import re
import time
from collections import Counter

import pytest
from helpers import assert_identical, checkpoints, curve, free_port, launch_many, toy, words
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train
from trueloop import checksums

KILLS = int(os.getenv("SOAK_KILLS", "8"))
EVERY = 3  # updates between checkpoints
FLAGS = "--noise --batch-norm --optimizer adamw --lr 0.003 --momentum 0.9 --ema-decay 0.9 --schedule cosine"
FLAGS += f" --steps {25 * KILLS} --log-every 2 --eval-every 5 --checkpoint-every {EVERY} --threads 1"

# The processes that get killed are forked with torch already imported, so that a kill costs a second and not ten.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["accelerate", "pytest", "torch.distributed.checkpoint", "torch.utils.tensorboard"])


def work(rank, port, out):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", ACCELERATE_USE_CPU="true")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    train.main(words(*toy(out, FLAGS, "--pause 0.02")))


def logged(out, text):
    return (out / "train.log").read_text().count(text) if (out / "train.log").exists() else 0


def newest(out):
    return max(checkpoints(out), default=0)


def wait_while_alive(workers, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert all(worker.is_alive() for worker in workers) and time.monotonic() < deadline
        time.sleep(0.01)


def kill_at_random(out, chance, saves):
    """Kill either process and then the other, a moment after `saves` new checkpoints. Returns what that cut short."""
    port, starts, goal = free_port(), logged(out, "training on 2 x"), newest(out) + saves * EVERY
    workers = [FORKS.Process(target=work, args=(rank, port, out)) for rank in range(2)]
    try:
        for worker in workers:
            worker.start()
        wait_while_alive(workers, lambda: logged(out, "training on 2 x") > starts and newest(out) >= goal)
        time.sleep(chance.uniform(0, 0.25))
        assert all(worker.is_alive() for worker in workers)
        chance.choice(workers).kill()
        time.sleep(chance.uniform(0, 0.03))
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    return "a save" if list(out.glob("*/.*.draft")) else "training"


def flip_a_byte(out, chance):
    """In the newest checkpoint. Returns its step."""
    folders = sorted(out.glob("checkpoints/step-*"))
    assert len(folders) >= 2 and not any(map(checksums.damage, folders))
    path = chance.choice(sorted(folders[-1].iterdir()))
    data = bytearray(path.read_bytes())
    data[chance.randrange(len(data))] ^= 0xFF
    path.write_bytes(data)
    return folders[-1].name.removeprefix("step-")


@pytest.mark.timeout(600 + 30 * KILLS)
def test_kills_change_nothing(tmp_path):
    out, chance = tmp_path / "killed", random.Random(0)
    interrupted, flipped = Counter(), set()
    for kill in range(KILLS):
        flips = kill % 4 == 3
        saves = 2 if flips else chance.randrange(3)  # a flip needs a checkpoint to fall back to, on any machine
        interrupted[kill_at_random(out, chance, saves)] += 1
        if flips:
            flipped.add(flip_a_byte(out, chance))
    print(f"{KILLS} kills, during {dict(interrupted)}; {logged(out, 'resuming')} resumes; at {checkpoints(out)}")
    assert not (out / "summary.json").exists() and len(flipped) == KILLS // 4 > 0
    launch_many(2, [toy(out, FLAGS), toy(tmp_path / "unbroken", FLAGS)], seconds=300 + 10 * KILLS)
    assert_identical(out, tmp_path / "unbroken")
    # A kill damages nothing, and each flip is noticed.
    assert set(re.findall(r"step-(\d+) is damaged", (out / "train.log").read_text())) == flipped
    board = EventAccumulator(str(out / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == list(curve(out, "train/loss"))
