"""Kill a two-process run at random moments; it must end as an unbroken one does. `make soak` kills 100 times."""

import os
import random
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest
from helpers import TRAIN, assert_identical, checkpoints, curve, launch_many, launcher, started, toy, wait_until, words
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

KILLS = int(os.getenv("SOAK_KILLS", "3"))
FLAGS = "--noise --batch-norm --optimizer adamw --lr 0.003 --momentum 0.9 --ema-decay 0.9 --schedule cosine"
FLAGS += f" --steps {40 * KILLS} --log-every 2 --eval-every 5 --checkpoint-every 2 --threads 1"


def starts(out):
    return (out / "train.log").read_text().count("resuming from") if (out / "train.log").exists() else 0


def kill_at_random(out, chance):
    """Returns what the kill interrupted. The moment is random within the training, where most can go wrong."""
    before = (out / "config.json").stat().st_mtime_ns if (out / "config.json").exists() else 0
    with started([*launcher(2), TRAIN, *words(*toy(out, FLAGS, "--pause 0.005"))]) as process:
        wait_until(
            lambda: (out / "config.json").exists() and (out / "config.json").stat().st_mtime_ns > before, process
        )
        workers = psutil.Process(process.pid).children()
        assert len(workers) == 2
        time.sleep(chance.uniform(0, 0.5))
        for worker in chance.sample(workers, chance.choice([1, 2])):
            worker.kill()
        time.sleep(chance.uniform(0, 0.05))  # a survivor goes on for a moment
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        process.kill()
    return "a save" if list(out.glob("*/.*.draft")) else "training"


@pytest.mark.timeout(600 + 60 * KILLS)
def test_kills_change_nothing(tmp_path):
    out, chance = tmp_path / "killed", random.Random(0)
    interrupted = Counter(kill_at_random(out, chance) for _ in range(KILLS))
    print(f"{KILLS} kills, during {dict(interrupted)}; {starts(out)} resumes; checkpoints {checkpoints(out)}")
    assert not (out / "summary.json").exists()
    launch_many(2, [toy(out, FLAGS), toy(tmp_path / "unbroken", FLAGS)], seconds=300 + 10 * KILLS)
    assert_identical(out, tmp_path / "unbroken")
    board = EventAccumulator(str(out / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == list(curve(out, "train/loss"))
