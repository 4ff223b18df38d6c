"""What only real processes show: nobody waits inside a round, signals, failures, and eight nodes."""

import shutil
import signal

import strategy_reference as reference
import torch
from helpers import (
    TOY,
    TRAIN,
    assert_identical,
    checkpoints,
    error_lines,
    finish,
    launch,
    launch_many,
    launcher,
    run,
    started,
    summary,
    wait_until,
    weights,
    words,
)

# With --hold, process 1 stays in its first update until process 0 has ended its round, and then asks to stop.
UNEVEN_TASK = """
import signal
import toy_task
from toy_task import *

@dataclass
class Options(toy_task.Options):
    hold: str = ""

MAY_CHANGE = toy_task.MAY_CHANGE | {"hold"}

def run_batch(model, batch, cfg):
    if cfg.hold and torch.is_grad_enabled() and cfg.rank == 1 and not Path(cfg.hold, "1.txt").exists():
        while not Path(cfg.hold, "0.txt").exists() or len(Path(cfg.hold, "0.txt").read_text().splitlines()) < 20:
            time.sleep(0.01)
        time.sleep(0.3)
        signal.raise_signal(signal.SIGTERM)
    return toy_task.run_batch(model, batch, cfg)
"""


def test_stops_and_saves_inside_a_round(tmp_path):
    shutil.copy(TOY, tmp_path)
    (tmp_path / "uneven.py").write_text(UNEVEN_TASK)
    for name in ("held", "journal", "stop-file"):
        (tmp_path / name).mkdir()
    (tmp_path / "stop-file/STOP").touch()
    flags = ["--task", tmp_path / "uneven.py", "--strategy diloco --sync-every 20 --steps 50 --eval-every 0 --noise"]

    def case(name, *more):
        return [*flags, "--out", tmp_path / name, *more]

    with started([*launcher(2), TRAIN, *words(*case("signal", "--pause 0.3 --journal", tmp_path / "journal"))]) as job:
        wait_until((tmp_path / "journal/1.txt").exists, job)
        job.send_signal(signal.SIGTERM)
        finish(job, 60)
    stopped = summary(tmp_path / "signal")
    assert (stopped["status"], stopped["processes"]) == ("stopped", 2)
    assert checkpoints(tmp_path / "signal") == [stopped["step"]] and stopped["step"] < 20

    runs = [case("whole"), case("signal"), case("timed", "--checkpoint-minutes 0.001 --pause 0.01 --keep 99")]
    runs += [case("uneven", "--hold", tmp_path / "held", "--journal", tmp_path / "held"), case("uneven")]
    runs += [case("stop-file", "--pause 0.05"), case("stop-file")]
    launch_many(2, runs)
    for name in ("signal", "timed", "uneven", "stop-file"):
        assert_identical(tmp_path / "whole", tmp_path / name)
    assert any(step % 20 for step in checkpoints(tmp_path / "timed")[:-1])
    assert checkpoints(tmp_path / "uneven") == [21, 50]  # process 0 had run ahead, and was waiting in its sync
    assert checkpoints(tmp_path / "stop-file")[0] < 20


def test_a_failure_inside_a_round_ends_all_processes_with_its_error(tmp_path):
    flags = "--strategy local-sgd --sync-every 9999 --steps 9999 --eval-every 0 --pause 0.05 --fail step"
    result = launch(2, "--task", TOY, "--out", tmp_path, flags, seconds=120)
    assert result.returncode != 0
    assert error_lines(result)[0].startswith(f"error: rank 1: planted failure in step ({TOY}, line ")


def test_eight_processes_go_on_from_the_sync_of_one(tmp_path):
    flags = ["--task", TOY, "--strategy local-sgd --sync-every 2 --out"]
    run(*flags, tmp_path / "grown", "--stop-at 2")
    launch_many(8, [[*flags, tmp_path / "grown"], [*flags, tmp_path / "islands", "--island-size 3"]])
    model = reference.first_model()
    torch.nn.utils.vector_to_parameters(reference.simulate(1, reference.local_sgd(()))[2].mean, model.parameters())
    grown = reference.simulate(8, reference.local_sgd((4, 6, 7)), model=model, done=2)
    islands = reference.simulate(8, reference.islands((2, 4, 6, 7), 3))  # short batches leave some without rows
    torch.testing.assert_close(reference.flat(weights(tmp_path / "grown")), grown[7].mean)
    torch.testing.assert_close(reference.flat(weights(tmp_path / "islands")), islands[7].mean)
