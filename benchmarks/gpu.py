"""On a GPU: tokens a second and MFU of a 124M GPT in bf16, and the time to nanoGPT's 1.4697 on tinyshakespeare.txt.

Without a GPU it runs the same steps at a tiny size, which tries the script and measures nothing.
"""

import argparse
import math
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import nanogpt_peer
import torch
from measuring import BENCHMARKS, TRAIN, curve, launcher, print_machine, print_table, timed
from time_to_result import from_scratch, print_race

GPU = torch.cuda.is_available()
MODES = {"eager": "", "compiled": "--compile", "CUDA graphs": "--cuda-graphs", "both": "--compile --cuda-graphs"}
TINY = "--layers 1 --width 16 --heads 2 --context 16 --batch-size 2 --steps 30 --peak-tflops 1 --threads 1"
NANOGPT_LOSS = 1.4697
COMPILE_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
TOKENS_AN_UPDATE = 12 * 1024


def throughput(out: Path, flags: str) -> list[object]:
    flags += " --steps 100 --log-every 10 --mixed-precision bf16 --eval-every 0 --checkpoint-every 0"
    size = [] if GPU else TINY.split()
    timed([*launcher(), TRAIN, "--task", BENCHMARKS / "gpt2_task.py", *flags.split(), *size, "--out", out])
    tokens, mfu = (curve(out, f"perf/{name}")[2:] for name in ("count_per_second", "mfu"))  # past the compilation
    return [round(statistics.median(tokens)), f"{statistics.median(mfu):.1%}" if mfu else "set --peak-tflops"]


def fair_caches(folder: Path, name: str) -> dict[str, str]:
    """Both sides share one warm cache of Python's bytecode, and each command gets empty caches for compiled kernels."""
    env = os.environ | {"PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    return env | {variable: str(folder / name / variable) for variable in COMPILE_CACHES}


def race(data: Path, peer: Path | None, folder: Path, rounds: int) -> None:
    """A round is a seed of ours, and a run of nanoGPT. The first, untimed, warms the bytecode cache."""
    small = [] if GPU else [*TINY.split(), "--cuda-graphs", "false", "--val-fraction", "0.001"]
    peers_flags = "" if GPU else f"{nanogpt_peer.CPU_RECIPE} --max_iters=2"
    results: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for seed in range(rounds + 1):
        env = fair_caches(folder, f"ours-{seed}")
        flags = [*small, "--seed", seed]
        results["trueloop"].append(from_scratch("shakespeare-gpu.yaml", data, folder / f"race-{seed}", *flags, env=env))
        if peer:
            goal = NANOGPT_LOSS if seed else math.inf  # warming up ends at its first probe, which has compiled
            results["nanoGPT"].append(
                nanogpt_peer.race_to(peer, peers_flags, goal, fair_caches(folder, f"peer-{seed}"))
            )
    results = {name: runs[1:] for name, runs in results.items()}
    print_race(results)
    for name, runs in results.items():
        if missed := sum(loss > NANOGPT_LOSS for _, loss in runs):
            print(f"{name} missed {NANOGPT_LOSS} in {missed} of {rounds} rounds, so that ratio does not count")
    env = fair_caches(folder, "best")
    seconds, loss = from_scratch("shakespeare-gpu-best.yaml", data, folder / "best-loss", *small, env=env)
    print(f"shakespeare-gpu-best.yaml: a loss of {loss:.4f} in {seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="tinyshakespeare.txt")
    parser.add_argument("--nanogpt", type=Path, help="a checkout of nanoGPT")
    parser.add_argument("--rounds", type=int, default=3, help="of the race; each has another seed")
    args = parser.parse_args()
    print_machine()
    print(
        torch.cuda.get_device_name() if GPU else "NOT MEASURED: no GPU, so these figures of a tiny model mean nothing"
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        peer = args.nanogpt and nanogpt_peer.prepare(args.nanogpt, args.data, folder)
        modes = MODES if GPU else {"eager": ""}
        rows = [[f"trueloop, {mode}", *throughput(folder / mode, flags)] for mode, flags in modes.items()]
        if peer and GPU:  # its benchmark needs CUDA
            rows.append(["nanoGPT", round(TOKENS_AN_UPDATE / nanogpt_peer.seconds_an_update(peer)), ""])
        print_table(["", "Tokens a second", "MFU"], rows)
        race(args.data, peer, folder, args.rounds)


if __name__ == "__main__":
    main()
