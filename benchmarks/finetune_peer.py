"""`finetune --lora` beside TRL's SFTTrainer and transformers' Trainer, on the same rows with the same settings.

Each side trains in a process of its own. The adapters are then scored here, by plain transformers and peft, on the
same held-out answers. Speed is the training rows' tokens, without padding, over the seconds of the training loop.

LoRA of rank 8 trains on SmolLM2-135M-Instruct in 32 bits, for one epoch over 990 rows of instruction-data.json (by
Sebastian Raschka, github.com/rasbt/LLMs-from-scratch) in batches of 8; 108 others are scored. TRL's loss is written for
a GPU, so the Trainer is the fairer peer on a CPU. There `finetune` packs its rows, which it does not on a GPU.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from measuring import TRAIN, curve, print_machine, print_table, ratios, spread, timed

PEERS = ["TRL", "Trainer"]
RANK = 8
BATCH_SIZE = 8
LEARNING_RATE = 1e-3
HELD_OUT = 0.1


def question(row: dict[str, str]) -> list[dict[str, str]]:
    return [{"role": "user", "content": "\n\n".join(filter(None, [row["instruction"], row["input"]]))}]


def train_trueloop(args: Any, data: Path, out: Path, seed: int) -> tuple[float, Path]:
    """The seconds of training, and the adapter's folder."""
    flags = f"--task finetune --lora {RANK} --epochs 1 --batch-size {BATCH_SIZE} --lr {LEARNING_RATE} --seed {seed}"
    flags += " --schedule linear --warmup-steps 0 --weight-decay 0 --val-fraction 0 --test-fraction 0"
    flags += f" --eval-every 0 --checkpoint-every 0 --threads {args.threads} --mixed-precision {args.mixed_precision}"
    timed([sys.executable, TRAIN, *flags.split(), "--model", args.model, "--data", data, "--out", out])
    return sum(curve(out, "perf/data_seconds") + curve(out, "perf/train_seconds")), out / "final"


def train_peer(peer: str, args: Any, data: Path, out: Path, seed: int) -> tuple[float, Path]:
    flags = ["--model", args.model, "--threads", args.threads, "--mixed-precision", args.mixed_precision]
    flags += ["--peers", peer, "--data", data, "--peer-out", out, "--seeds", seed]
    _, printed = timed([sys.executable, __file__, *flags])
    return float(printed.split()[-1]), out


def run_peer(args: Any) -> None:
    """A peer's defaults are kept, but for those that would slow it or make the settings unequal."""
    [seed] = args.seeds
    transformers.set_seed(seed)
    settings = {
        "output_dir": str(args.peer_out),
        "num_train_epochs": 1,
        "per_device_train_batch_size": BATCH_SIZE,
        "learning_rate": LEARNING_RATE,
        "seed": seed,
        "bf16": args.mixed_precision == "bf16",
        "gradient_checkpointing": False,
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "report_to": "none",
    }
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK)
    make_trainer = sft_trainer if args.peers == ["TRL"] else plain_trainer
    trainer = make_trainer(args.model, json.loads(args.data.read_text()), lora, settings)
    start = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - start
    trainer.save_model()
    print(seconds)


def sft_trainer(name: str, rows: list[dict[str, str]], lora: Any, settings: dict[str, Any]) -> Any:
    import datasets
    import trl

    pairs = [{"prompt": question(row), "completion": [{"role": "assistant", "content": row["output"]}]} for row in rows]
    dataset = datasets.Dataset.from_list(pairs)
    return trl.SFTTrainer(load_model(name), trl.SFTConfig(**settings), train_dataset=dataset, peft_config=lora)


def plain_trainer(name: str, rows: list[dict[str, str]], lora: Any, settings: dict[str, Any]) -> Any:
    """transformers' own, since TRL's loss is written for a GPU and would flatter us on a CPU."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    pairs = [tokenize(tokenizer, row) for row in rows]
    dataset: Any = [{"input_ids": asked + answer, "labels": [-100] * len(asked) + answer} for asked, answer in pairs]
    model = peft.get_peft_model(load_model(name), lora)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return transformers.Trainer(model, transformers.TrainingArguments(**settings), collator, train_dataset=dataset)


def load_model(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def tokenize(tokenizer: Any, row: dict[str, str]) -> tuple[list[int], list[int]]:
    prompt = tokenizer.apply_chat_template(question(row), add_generation_prompt=True)["input_ids"]
    return prompt, [*tokenizer.encode(row["output"], add_special_tokens=False), tokenizer.eos_token_id]


@torch.no_grad()
def held_out_loss(name: str, adapter: Path, rows: list[tuple[list[int], list[int]]]) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = peft.PeftModel.from_pretrained(load_model(name), adapter).to(device).eval()
    total = 0.0
    for prompt, answer in rows:
        ids = torch.tensor([prompt + answer], device=device)
        logits = model(ids[:, :-1], logits_to_keep=len(answer)).logits[0]
        total += torch.nn.functional.cross_entropy(logits, ids[0, len(prompt) :], reduction="sum").item()
    return total / sum(len(answer) for _, answer in rows)


def compare(args: Any, folder: Path) -> None:
    rows = json.loads(args.data.read_text())
    random.Random(0).shuffle(rows)
    cut = round(HELD_OUT * len(rows))
    training = rows[cut:][: args.rows]
    (folder / "train.json").write_text(json.dumps(training))
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = sum(len(part) for row in training for part in tokenize(tokenizer, row))
    trained = [question(row) for row in training]
    held_out = [tokenize(tokenizer, row) for row in rows[:cut][: args.rows] if question(row) not in trained]

    sides: dict[str, Any] = {"trueloop": train_trueloop} | {peer: partial(train_peer, peer) for peer in args.peers}
    speeds: dict[str, list[float]] = {name: [] for name in sides}
    losses: dict[str, list[float]] = {name: [] for name in sides}
    for seed in args.seeds:
        for name, train in sides.items():
            seconds, adapter = train(args, folder / "train.json", folder / f"{name}-{seed}", seed)
            speeds[name].append(tokens / seconds)
            losses[name].append(held_out_loss(args.model, adapter, held_out))
    print(f"{len(training):,} rows of {tokens:,} tokens; {len(held_out)} held out; seeds {args.seeds}\n")
    table = [[name, spread(losses[name], 4), spread(speeds[name], 0)] for name in sides]
    for peer in args.peers:
        loss_ratios = ratios(losses["trueloop"], losses[peer])
        speed_ratios = ratios(speeds["trueloop"], speeds[peer])
        table.append([f"trueloop / {peer}", spread(loss_ratios, 3), spread(speed_ratios)])
    print_table(["", "Held-out loss", "Tokens a second"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a JSON list of instruction, input and output")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--rows", type=int, help="train on this many rows, for a shorter run")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--mixed-precision", choices=["no", "bf16"], default="no")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--peer-out", type=Path, help=argparse.SUPPRESS)  # this process is a peer's side
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    transformers.logging.disable_progress_bar()
    if args.peer_out:
        run_peer(args)
        return
    print_machine("transformers", "peft", "trl")
    with tempfile.TemporaryDirectory() as folder:
        compare(args, Path(folder))


if __name__ == "__main__":
    main()
