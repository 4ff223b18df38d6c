"""Kill a run at random moments, and flip a byte now and then; it must end as an unbroken one does.

Under --deterministic, the number of processes changes at each kill. `make soak` kills 100 times.
"""

import os
import random
import re
import time
from collections import Counter

import pytest
from forks import Ranks
from helpers import TRAIN, assert_identical, checkpoints, curve, free_port, launch_many, toy, words
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trueloop.base import checksums

KILLS = int(os.getenv("SOAK_KILLS", "8"))
EVERY = 3  # updates between checkpoints
FLAGS = "--noise --batch-norm --optimizer adamw --lr 0.003 --momentum 0.9 --ema-decay 0.9 --schedule cosine"
FLAGS += f" --steps {25 * KILLS} --log-every 2 --eval-every 5 --checkpoint-every {EVERY} --threads 1"
FLAGS += " --trackers tensorboard"


def logged(out, text):
    return (out / "train.log").read_text().count(text) if (out / "train.log").exists() else 0


def newest(out):
    return max(checkpoints(out), default=0)


def wait_while_alive(workers, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert all(worker.is_alive() for worker in workers) and time.monotonic() < deadline
        time.sleep(0.01)


def kill_at_random(out, flags, processes, chance, saves):
    """Kill any process and then the others, a moment after `saves` new checkpoints. Returns what that cut short."""
    line = f"training on {processes} x"
    starts, goal = logged(out, line), newest(out) + saves * EVERY
    with Ranks(processes, free_port(), words(TRAIN, *toy(out, flags, "--pause 0.02"))) as ranks:
        wait_while_alive(ranks.workers, lambda: logged(out, line) > starts and newest(out) >= goal)
        time.sleep(chance.uniform(0, 0.25))
        assert all(worker.is_alive() for worker in ranks.workers)
        chance.choice(ranks.workers).kill()
        time.sleep(chance.uniform(0, 0.03))
    return "a save" if list(out.glob("*/.*.draft")) else "training"


def flip_a_byte(out, chance):
    """In the newest checkpoint's tensors, since its small files can be lost. Returns its step."""
    folders = sorted(out.glob("checkpoints/step-*"))
    assert len(folders) >= 2 and not any(map(checksums.damage, folders))
    path = chance.choice(sorted(folders[-1].glob("*.distcp")))
    data = bytearray(path.read_bytes())
    data[chance.randrange(len(data))] ^= 0xFF
    path.write_bytes(data)
    return folders[-1].name.removeprefix("step-")


@pytest.mark.timeout(600 + 30 * KILLS)
@pytest.mark.parametrize(("more", "counts"), [("", [2]), ("--deterministic --micro-batch-size 2", [4, 1, 2])])
def test_kills_change_nothing(tmp_path, more, counts):
    flags = f"{FLAGS} {more}"
    out, chance = tmp_path / "killed", random.Random(0)
    interrupted, flipped = Counter(), set()
    for kill in range(KILLS):
        flips = kill % 4 == 3
        saves = 2 if flips else chance.randrange(3)  # a flip needs a checkpoint to fall back to, on any machine
        interrupted[kill_at_random(out, flags, counts[kill % len(counts)], chance, saves)] += 1
        if flips:
            flipped.add(flip_a_byte(out, chance))
    print(f"{KILLS} kills, during {dict(interrupted)}; {logged(out, 'resuming')} resumes; at {checkpoints(out)}")
    assert not (out / "summary.json").exists() and len(flipped) == KILLS // 4 > 0
    launch_many(2, [toy(out, flags), toy(tmp_path / "unbroken", flags)], seconds=300 + 10 * KILLS)
    assert_identical(out, tmp_path / "unbroken")
    # A kill damages nothing, and each flip is noticed.
    assert set(re.findall(r"step-(\d+) is damaged", (out / "train.log").read_text())) == flipped
    board = EventAccumulator(str(out / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == list(curve(out, "train/loss"))
