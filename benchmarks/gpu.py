"""On a GPU: tokens a second and MFU of a 124M GPT in bf16, and the time to nanoGPT's 1.4697 on tinyshakespeare.txt.

Without a GPU it runs the same steps at a tiny size, which tries the script and measures nothing.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import nanogpt_peer
import torch
from measuring import BENCHMARKS, TRAIN, curve, launcher, print_machine, print_table, timed
from time_to_result import from_scratch, print_race

GPU = torch.cuda.is_available()
MODES = {"eager": "", "compiled": "--compile", "CUDA graphs": "--cuda-graphs", "both": "--compile --cuda-graphs"}
TINY = "--layers 1 --width 16 --heads 2 --context 16 --batch-size 2 --steps 20 --peak-tflops 1 --threads 1"
TOKENS_AN_UPDATE = 12 * 1024


def throughput(out: Path, flags: str) -> list[object]:
    flags += " --steps 60 --log-every 5 --mixed-precision bf16 --eval-every 0 --checkpoint-every 0"
    size = [] if GPU else TINY.split()
    timed([*launcher(), TRAIN, "--task", BENCHMARKS / "gpt2_task.py", *flags.split(), *size, "--out", out])
    tokens, mfu = (curve(out, f"perf/{name}")[2:] for name in ("count_per_second", "mfu"))  # past the compilation
    return [round(statistics.median(tokens)), f"{statistics.median(mfu):.1%}" if mfu else "set --peak-tflops"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="tinyshakespeare.txt")
    parser.add_argument("--nanogpt", type=Path, help="a checkout of nanoGPT")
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
        small = [] if GPU else [*TINY.split(), "--cuda-graphs", "false", "--val-fraction", "0.001"]
        results = {"trueloop": [from_scratch("shakespeare-gpu.yaml", args.data, folder / "race", *small)]}
        if peer:
            flags = "" if GPU else f"{nanogpt_peer.CPU_RECIPE} --max_iters=2"
            results["nanoGPT"] = [nanogpt_peer.train_shakespeare(peer, flags)]
        print_race(results)


if __name__ == "__main__":
    main()
