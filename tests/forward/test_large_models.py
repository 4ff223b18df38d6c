"""Under FSDP no process holds the whole model, and sharding may stop at a machine's edge."""

import json
import sys
from contextlib import ExitStack

import pytest
from helpers import (
    ROOT,
    TRAIN,
    assert_close,
    curve,
    environment,
    execute,
    finish,
    free_port,
    launch_many,
    launcher,
    run,
    started,
    summary,
    toy,
    weights,
    words,
)

WIDE = """
import json, re, threading
import toy_task
from toy_task import *

@dataclass
class Options(Options):
    width: int = 8
    tag: str = ""
MAY_CHANGE = MAY_CHANGE | {"tag"}

def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

def watch(path, main):
    start = most = private_bytes()
    while main.is_alive() and threading.current_thread() is watchers[-1]:
        if (now := private_bytes()) > most:
            most = now
            with open(path, "a") as file:
                print(most - start, file=file)
        time.sleep(0.01)

watchers = vars(threading).setdefault("watchers", [])

def load_data(cfg):
    path = Path(__file__).with_name(f"{cfg.tag}-{cfg.rank}.rise")
    watchers.append(threading.Thread(target=watch, args=(path, threading.main_thread())))
    watchers[-1].start()
    return toy_task.load_data(cfg)

class Layer(nn.Module):
    def __init__(self, width, number):
        super().__init__()
        self.weight = nn.Parameter([torch.randn, torch.zeros, torch.ones][number % 3](width, width) / width)
        self.linear = nn.Linear(width, width)
        nn.init.normal_(self.linear.weight, std=0.01)

    def forward(self, x):
        return x + (self.linear(x) @ self.weight).tanh()

def build_model(cfg, meta):
    layers = [Layer(cfg.width, number) for number in range(20)]
    return nn.Sequential(nn.Linear(6, cfg.width), *layers, nn.Linear(cfg.width, MOST_TARGETS))

def export(model, folder, cfg, meta):
    (folder / "sum.json").write_text(json.dumps(model[1].weight.sum().item()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_process_holds_the_whole_model_and_the_first_weights_are_an_unsharded_builds(tmp_path):
    (tmp_path / "wide.py").write_text(WIDE)
    common = ["--task", tmp_path / "wide.py", "--steps 2 --held-out 4 --splits train val --lr 0.001 --eval-every 2"]
    wide = [*common, "--width 512 --parallel fsdp --out"]
    runs = {
        "imports": [*common, "--parallel fsdp --out", tmp_path / "tiny"],
        "start": [*wide, tmp_path / "run", "--stop-at 1"],
        "resume": [*wide, tmp_path / "run"],
        "warm": [*wide, tmp_path / "warm", "--init-from", tmp_path / "run/final"],
        "evaluate": [*wide, tmp_path / "run", "--evaluate"],
    }
    launch_many(4, [[*flags, "--tag", tag] for tag, flags in runs.items()])
    model_bytes = 4 * summary(tmp_path / "run")["parameters"]
    for tag in list(runs)[1:]:
        rises = [int(path.read_text().split()[-1]) for path in tmp_path.glob(f"{tag}-*.rise")]
        assert len(rises) == 4 and model_bytes / 8 < max(rises) < model_bytes, (tag, rises)

    (tmp_path / "wide.py").write_text(WIDE.replace("watchers[-1].start()", "pass"))
    run(*common, "--width 512 --checkpoint-every 0 --out", tmp_path / "alone")
    assert_close(weights(tmp_path / "run"), weights(tmp_path / "alone"), 1e-6)
    assert curve(tmp_path / "warm", "val/loss")[0] == curve(tmp_path / "run", "val/loss")[2]
    exported = json.loads((tmp_path / "run/final/sum.json").read_text())
    assert exported == weights(tmp_path / "run")["1.weight"].sum().item()


MESH = """
import toy_task
from toy_task import *
def run_batch(model, batch, cfg):
    if cfg.processes == 4:
        weight = model.blocks[2].weight
        assert weight.device_mesh.mesh.tolist() == [[0, 1], [2, 3]] and weight.to_local().shape == (5, 10)
    return toy_task.run_batch(model, batch, cfg)
"""
# The gradient of a bias before BatchNorm is rounding alone, which Adam would magnify. --odd-parameters freezes it.
# So is that of the whole layer, if BatchNorm sees only two rows, which it turns into 1 and -1.
HYBRID = "--noise --batch-norm --odd-parameters --rows 64 --batch-size 32 --micro-batch-size 8"
HYBRID += " --optimizer muon --lr 0.01 --clip-norm 0.3 --ema-decay 0.9 --threads 1"


def test_hybrid_sharding_on_two_machines_of_two_processes(tmp_path):
    (tmp_path / "task.py").write_text(MESH)
    flags = [*words(*toy(tmp_path / "run", HYBRID)), "--task", tmp_path / "task.py"]
    env = environment(PYTHONPATH=ROOT / "tests")
    machines = f"--num_machines 2 --main_process_ip 127.0.0.1 --main_process_port {free_port()}"
    hybrid = f"--use_fsdp --fsdp_version 1 --fsdp_sharding_strategy HYBRID_SHARD {machines} --machine_rank"
    with ExitStack() as stack:
        commands = [[*launcher(4, hybrid, rank), TRAIN, *flags, "--stop-at", 3] for rank in range(2)]
        results = [finish(each) for each in [stack.enter_context(started(each, env=env)) for each in commands]]
    assert [result.returncode for result in results] == [0, 0], results[0].stderr[-3000:]
    assert summary(tmp_path / "run")["processes"] == 4

    sizes = "--use_fsdp --fsdp_version 2 --use_parallelism_config"
    sizes += " --parallelism_config_dp_replicate_size 2 --parallelism_config_dp_shard_size 2"
    result = execute([*launcher(4, sizes), TRAIN, *flags], env=env)
    assert result.returncode == 0 and summary(tmp_path / "run")["processes"] == 4, result.stderr[-3000:]
    run(*toy(tmp_path / "alone", HYBRID))
    assert_close(weights(tmp_path / "run"), weights(tmp_path / "alone"), 1e-5)
    assert curve(tmp_path / "run", "train/grad_norm") == pytest.approx(
        curve(tmp_path / "alone", "train/grad_norm"), 1e-4
    )
