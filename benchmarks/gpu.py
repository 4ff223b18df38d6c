"""On a GPU, beside nanoGPT: tokens a second of a 124M GPT in bf16, and the time to its 1.4697 on tinyshakespeare.txt.

Without a GPU it runs the same steps at a tiny size, which tries the script and measures nothing.

`make bench-gpu-throughput` gives tokens a second and MFU (eager, compiled, with CUDA graphs, and both) beside nanoGPT's
bench.py. `make bench-gpu-race` races shakespeare-gpu.yaml against nanoGPT's GPU recipe, whose clock stops at its first
evaluation at or below that loss. Both sides get the same warm bytecode cache, and empty compile caches. Last, it runs
shakespeare-gpu-best.yaml, a longer recipe for the lowest loss.
"""

import argparse
import math
import os
import statistics
import tempfile
from pathlib import Path

import nanogpt_peer
import torch
from measuring import BENCHMARKS, TRAIN, curve, launcher, print_machine, print_table, spread, timed
from time_to_result import from_scratch

GPU = torch.cuda.is_available()
MODES = {"eager": "", "compiled": "--compile", "CUDA graphs": "--cuda-graphs", "both": "--compile --cuda-graphs"}
TINY = "--layers 1 --width 16 --heads 2 --context 16 --batch-size 2 --steps 30 --peak-tflops 1 --threads 1"
TINY += " --compile false --cuda-graphs false"
SIZE = [] if GPU else TINY.split()
# nanoGPT has begun to overfit by then. Its schedule stays that of its recipe.
PEERS_FLAGS = "--max_iters=2500" if GPU else f"{nanogpt_peer.CPU_RECIPE} --max_iters=2"
NANOGPT_LOSS = 1.4697
TIMES_AS_FAST, TIMES_SOONER, BEST_LOSS = 1.15, 7, 1.41  # the targets
COMPILE_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
TOKENS_AN_UPDATE = 12 * 1024
NO_PEER = "nanoGPT was not run; name its checkout with NANOGPT=PATH"


def speed(out: Path, flags: str) -> tuple[float, str]:
    """Tokens a second, and the MFU."""
    flags += " --steps 100 --log-every 10 --mixed-precision bf16 --eval-every 0 --checkpoint-every 0"
    timed([*launcher(), TRAIN, "--task", BENCHMARKS / "gpt2_task.py", *flags.split(), *SIZE, "--out", out])
    tokens, mfu = (curve(out, f"perf/{name}")[2:] for name in ("count_per_second", "mfu"))  # past the compilation
    return statistics.median(tokens), f"{statistics.median(mfu):.1%}" if mfu else "this card's peak is not known"


def throughput(args: argparse.Namespace, folder: Path) -> None:
    speeds = {f"trueloop, {mode}": speed(folder / mode, flags) for mode, flags in MODES.items()}
    fastest = max(tokens for tokens, _ in speeds.values())
    verdict = NO_PEER if GPU else "nanoGPT was not run, since its benchmark needs CUDA"
    if args.nanogpt and GPU:
        theirs = TOKENS_AN_UPDATE / nanogpt_peer.seconds_an_update(nanogpt_peer.copied(args.nanogpt, folder))
        speeds["nanoGPT"] = theirs, ""
        verdict = f"trueloop's fastest mode is {fastest / theirs:.2f} times as fast; the target is {TIMES_AS_FAST}"
    print_table(["", "Tokens a second", "MFU"], [[name, round(tokens), mfu] for name, (tokens, mfu) in speeds.items()])
    print(verdict)


def fair_caches(folder: Path, name: str) -> dict[str, str]:
    """Both sides share one warm cache of Python's bytecode, and each command gets empty caches for compiled kernels."""
    env = os.environ | {"PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    return env | {variable: str(folder / "caches" / name / variable) for variable in COMPILE_CACHES}


def race(args: argparse.Namespace, folder: Path) -> None:
    """Each side's first run is not timed, and warms the bytecode cache. nanoGPT has one seed, so it is timed once."""

    def ours(config: str, name: str, *flags: object) -> tuple[float, float]:
        small = [] if GPU else [*SIZE, "--val-fraction", 0.001]
        return from_scratch(config, args.data, folder / name, *small, *flags, env=fair_caches(folder, name))

    _, loss = ours("shakespeare-gpu-best.yaml", "best")
    print(f"shakespeare-gpu-best.yaml: a loss of {loss:.4f}; the target is {BEST_LOSS}\n", flush=True)
    runs = {"trueloop": [ours("shakespeare-gpu.yaml", f"seed-{seed}", "--seed", seed) for seed in range(args.rounds)]}
    verdict = NO_PEER
    if args.nanogpt:
        peer = nanogpt_peer.prepare(args.nanogpt, args.data, folder)
        nanogpt_peer.race_to(peer, PEERS_FLAGS, math.inf, fair_caches(folder, "warm-up"))  # its first probe compiles
        runs["nanoGPT"] = [nanogpt_peer.race_to(peer, PEERS_FLAGS, NANOGPT_LOSS, fair_caches(folder, "peer"))]
        sooner = spread(runs["nanoGPT"][0][0] / seconds for seconds, _ in runs["trueloop"])
        verdict = f"trueloop is {sooner} times sooner; the target is {TIMES_SOONER}"
    columns = {name: list(zip(*each, strict=True)) for name, each in runs.items()}
    rows = [[name, spread(seconds, 1), spread(losses, 4)] for name, (seconds, losses) in columns.items()]
    print_table(["", "Seconds", "Validation loss"], rows)
    print(verdict)
    for name, (_, losses) in columns.items():
        if missed := sum(loss > NANOGPT_LOSS for loss in losses):
            print(f"{name} missed {NANOGPT_LOSS} in {missed} of {len(losses)} runs, so no ratio counts")


def main() -> None:
    parts = {"throughput": throughput, "race": race}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", type=Path, required=True, help="tinyshakespeare.txt, for the race")
    parser.add_argument("--nanogpt", type=Path, help="a checkout of nanoGPT")
    parser.add_argument("--rounds", type=int, default=3, help="of the race; each has another seed")
    args = parser.parse_args()
    print_machine()
    print(torch.cuda.get_device_name() if GPU else "NOT MEASURED: no GPU, so these figures mean nothing", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        parts[args.part](args, Path(scratch))


if __name__ == "__main__":
    main()
