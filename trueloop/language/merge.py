"""Add a LoRA run's adapters to its model, as a folder that transformers and --model open."""

import argparse
import hashlib
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from trueloop.base import run_files
from trueloop.base.files import checksum, draft_of, read_json, write_json
from trueloop.language import chat, lora, pretrained
from trueloop.messages import printable, require


def merge_command(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="trueloop merge", description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a run with --lora")
    parser.add_argument("folder", type=Path, help="a new folder for the merged model")
    parser.add_argument("--use", choices=["best", "final"], default="best", help="which weights (default: best)")
    parser.add_argument("--model", help="where the run's --model is now, if it has moved")
    args = parser.parse_args(argv)
    try:
        merge(args.run.expanduser(), args.folder.expanduser(), args.use, args.model)
    except (ValueError, OSError, ImportError, SafetensorError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
    print(f"merged the {args.use} weights of {args.run} into {args.folder}")


def merge(run: Path, folder: Path, use: str = "best", model_name: str | None = None) -> None:
    record = read_json(run / "config.json") if (run / "config.json").is_file() else {}
    require("shaping" in record, f"{run} is not a run folder; give the --out of a run with --lora")
    require(record["shaping"].get("lora"), f"{run} was trained without --lora, so {run / use} opens as it is")
    require((run / use / "meta.json").is_file(), f"there is no {run / use} yet; let the run go on")
    require(not os.path.lexists(folder), f"{folder} exists; name a new folder")
    cfg = SimpleNamespace(**record["shaping"] | {"run_format": run_files.began_in(run), "meta": None})
    cfg.model = model_name or cfg.model
    meta = read_json(run / use / "meta.json")
    model = merged(adapted_model(run / use, cfg, meta))
    if "chat" in meta:
        model.generation_config.eos_token_id = chat.end_tokens(meta)
    draft = draft_of(folder)
    draft.mkdir(parents=True)
    try:
        with pretrained.library(cfg.model):
            model.save_pretrained(draft)
        pretrained.export_tokenizer(draft, cfg, meta)
        # A run that starts from it asks what it was trained on.
        write_json(draft / "meta.json", {name: meta[name] for name in ("digest", "trained") if name in meta})
        for file in draft.glob("*.safetensors"):  # safetensors writes for the owner alone
            shutil.copymode(draft / "config.json", file)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def adapted_model(weights: Path, cfg: Any, meta: dict) -> Any:
    file = weights / "model.safetensors"
    sums = read_json(weights / "checksums.json") if (weights / "checksums.json").is_file() else {}
    require(file.name not in sums or checksum(file) in sums[file.name], f"{file} is damaged; --use other weights")
    model = lora.add_adapters(pretrained.build("AutoModelForCausalLM", cfg, meta["model"], frozen=True), cfg, meta)
    state = model.state_dict(keep_vars=True)
    frozen = {name for name, each in state.items() if isinstance(each, torch.nn.Parameter) and not each.requires_grad}
    hashed = hashlib.sha256()
    for name in sorted(frozen):
        hashed.update(state[name].contiguous().reshape(-1).view(torch.uint8).numpy().data)
    require(
        hashed.hexdigest()[:16] == read_json(weights / "frozen.json"),
        f"{cfg.model} is not the model that {weights.parent} was trained on; give that one as --model",
    )
    adapters = load_file(file)
    require(adapters.keys() == state.keys() - frozen, f"{file} holds other adapters than --lora makes; merge by peft")
    model.load_state_dict(adapters, strict=False)
    return model.eval()


@torch.no_grad()
def merged(model: Any) -> Any:
    """In place. An adapter on one of two tied layers has no place in their common weight, so the result is tried."""
    ids = torch.arange(8)[None]
    before = model(input_ids=ids).logits
    model = model.merge_and_unload()
    gap = (model(input_ids=ids).logits - before).abs().max()
    require(
        gap <= 1e-3 * before.abs().max(),
        "the merged model would answer differently; use the run as it is, or leave tied layers out of --lora-modules",
    )
    return model
