"""Fine-tune a Hugging Face causal language model on text, or on prompt and completion pairs.

python train.py --task finetune --data book.txt --out runs/book
python train.py --task finetune --data pairs.jsonl --prompt question --completion answer --epochs 3
python train.py --out runs/book --predict "Once upon a time"
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from trueloop.batching import TokenRows, rows_a_pass
from trueloop.encoding import read_text
from trueloop.language import corpus, pretrained
from trueloop.language.corpus import IGNORED, Sequences
from trueloop.tables.predictions import write_predictions
from trueloop.tables.reader import TableOptions, read_table
from trueloop.tables.table import count, log

TEXT_CONTEXT, PAIR_CONTEXT = 128, 1024


@dataclass
class Options(TableOptions):
    model: str = "distilbert/distilgpt2"  # a name on the Hugging Face Hub, or a folder
    text: str = ""  # a table's column of documents (default: text, unless the table has pairs)
    prompt: str = ""  # a table's column of prompts, which carry no loss (default: prompt)
    completion: str = ""  # a table's column of completions (default: completion)
    separator: str = "\n"  # goes between a prompt and its completion
    context: int | None = None  # most tokens that the model reads a row (default: 128; for pairs 1,024)
    new_tokens: int = 64  # most tokens that --predict writes for a prompt
    temperature: float = 0.0  # of --predict and the samples; 0 takes the likeliest token


DEFAULTS = {"steps": 20, "batch_size": 4, "lr": 1e-4, "schedule": "linear", "warmup_steps": 0.1}
DEFAULTS |= {"val_fraction": 0.02, "test_fraction": 0.02, "probe_rows": 16}
DEFAULTS |= {"eval_every": 100, "checkpoint_every": 500}
MAY_CHANGE = {"predictions", "new_tokens", "temperature"}
export = pretrained.export


def load_data(cfg: Any) -> tuple[dict[str, Sequences], dict]:
    texts = corpus.read(cfg)
    meta = cfg.meta or make_meta(texts, cfg)
    tokenizer = pretrained.load_tokenizer(meta["model"])
    splits = texts.tokenize(tokenizer, meta["context"], meta["model"]["end_token"], cfg.separator)
    if not cfg.meta:
        rows = len(splits["train"])
        log.info(f"{count(rows, 'training row')} of up to {meta['context']} tokens")
        if cfg.steps and cfg.steps * cfg.batch_size < rows:
            log.info(f"--steps {cfg.steps} uses {cfg.steps * cfg.batch_size:,} of them; --epochs 1 uses all")
    return splits, meta


def make_meta(texts: corpus.Corpus, cfg: Any) -> dict:
    model = pretrained.describe(cfg.model)
    paired = "prompt" in texts.columns
    if model["end_token"] is None:
        raise ValueError(f"--model {cfg.model} has no end-of-text token; give a causal language model")
    if cfg.separator != Options.separator and not paired:
        raise ValueError("--separator needs prompt and completion pairs; drop it")
    default = min(PAIR_CONTEXT if paired else TEXT_CONTEXT, model["most_tokens"])
    context = default if cfg.context is None else cfg.context
    if not 2 <= context <= model["most_tokens"]:
        raise ValueError(f"--context must be from 2 to {model['most_tokens']} for {cfg.model}")
    return {"columns": texts.columns, "context": context, "digest": texts.digest(), "model": model}


def build_model(cfg: Any, meta: dict) -> Any:
    if cfg.new_tokens < 1 or cfg.temperature < 0:
        raise ValueError("--new-tokens must be above 0, and --temperature 0 or more")
    model = pretrained.build("AutoModelForCausalLM", cfg, meta["model"])
    config = model.config
    # BERT and its kin load as "causal" models too, but would read the answer off the next position.
    masked = config.model_type in pretrained.masked_model_types() and not getattr(config, "is_decoder", False)
    if masked or meta["model"]["config"].get("is_encoder_decoder"):
        raise ValueError(f"--model {cfg.model} is not a causal language model; give one such as gpt2")
    return model


def run_batch(model: Any, batch: tuple[Tensor, Tensor], cfg: Any) -> dict[str, tuple[Tensor, Tensor]]:
    inputs, targets = batch
    logits = model(input_ids=inputs, use_cache=False).logits  # padding is on the right, so none is seen
    loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum")
    return {"loss": (loss, (targets != IGNORED).sum())}


def metrics(totals: dict, meta: dict) -> dict[str, float]:
    loss, tokens = totals["loss"]
    return {"perplexity": math.exp(min(loss / tokens, 700))}


def complete(model: Any, tokenizer: Any, prompts: list[list[int]], new_tokens: int, cfg: Any, meta: dict) -> list[str]:
    """What the model writes after each prompt, up to its end-of-text token."""
    end, room = meta["model"]["end_token"], meta["model"]["most_tokens"] - new_tokens
    backwards = TokenRows(prompt[-room:][::-1] for prompt in prompts)  # to pad on the left
    sampling = {"temperature": cfg.temperature, "top_k": 0, "top_p": 1.0} if cfg.temperature else {}
    texts: dict[int, str] = {}
    for rows in backwards.batches_by_length(rows_a_pass(cfg)):
        ids = backwards.padded(rows, -1).flip(1).to(model.device)
        output = model.generate(
            input_ids=ids.where(ids >= 0, end),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=new_tokens,
            eos_token_id=end,
            pad_token_id=end,
            do_sample=bool(sampling),
            **sampling,
        )
        for row, new in zip(rows, output[:, ids.shape[1] :].tolist(), strict=True):
            texts[row] = corpus.decode_after(tokenizer, prompts[row], new[: [*new, end].index(end)])
    return [texts[row] for row in range(len(prompts))]


def preview(model: Any, batch: Any, totals: dict, cfg: Any, meta: dict) -> dict[str, str]:
    tokenizer, (inputs, targets) = pretrained.load_tokenizer(meta["model"]), batch
    first_target = int((targets[0] != IGNORED).int().argmax())
    prompt = inputs[0, : first_target + 1 if "prompt" in meta["columns"] else 16].tolist()
    new_tokens = min(cfg.new_tokens, 24, meta["model"]["most_tokens"] // 2)
    [text] = complete(model, tokenizer, [prompt], new_tokens, cfg, meta)
    return {"sample": re.sub(r"[\x00-\x08\x0b-\x1f]", "?", f"{tokenizer.decode(prompt)}>>>{text.rstrip()}")}


def predict(model: Any, cfg: Any, meta: dict) -> None:
    """--predict is a table with the prompt column, a text file with a prompt a line, or the prompt itself."""
    most = meta["model"]["most_tokens"]
    if cfg.new_tokens >= most:
        raise ValueError(f"--new-tokens must be below {most} for this model")
    column = meta["columns"].get("prompt") or meta["columns"].get("text") or "prompt"
    table, is_file = None, corpus.names_a_file(cfg.predict)
    if is_file and corpus.is_plain_text(cfg.predict):
        prompts = read_text(cfg.predict, cfg.encoding).removesuffix("\n").split("\n")
    elif is_file:
        table = read_table(cfg.predict, cfg, expect=[column])
        prompts = table.text(column)
    else:
        prompts = [cfg.predict]
    tokenizer, end = pretrained.load_tokenizer(meta["model"]), meta["model"]["end_token"]
    ending = cfg.separator if "prompt" in meta["columns"] else ""
    ids = list(corpus.tokenize_prompts(tokenizer, prompts, ending, end))
    if cut := sum(len(prompt) > most - cfg.new_tokens for prompt in ids):
        log.info(f"kept the last {most - cfg.new_tokens} tokens of {count(cut, 'long prompt')}")
    texts = complete(model, tokenizer, ids, cfg.new_tokens, cfg, meta)
    if is_file or cfg.predictions:
        write_predictions(cfg, ({} if table else {"prompt": prompts}) | {"prediction": texts}, table)
    else:
        print(cfg.predict + ending + texts[0])
