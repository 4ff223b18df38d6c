"""Fine-tune a Hugging Face causal language model on text, prompt and completion pairs, or conversations.

python train.py --task finetune --data book.txt --out runs/book
python train.py --task finetune --data pairs.jsonl --prompt question --completion answer --epochs 3
python train.py --task finetune --data chat.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --lora 8 --lr 1e-3
python train.py --out runs/book --predict "Once upon a time"
"""

import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from trueloop.batching import TokenRows, may_split_pass, rows_a_pass
from trueloop.language import causal_loss, chat, conversations, corpus, lora, pretrained, prompts
from trueloop.language.corpus import IGNORED, Sequences
from trueloop.messages import printable
from trueloop.rules.texts import LanguageRules
from trueloop.tables.predictions import write_predictions
from trueloop.tables.reader import Table, TableOptions
from trueloop.tables.table import count, log
from trueloop.tasklib.splits import is_training
from trueloop.tasklib.warm_start import check_start
from trueloop.text.attention import without_cudnn_attention

TEXT_CONTEXT, PAIR_CONTEXT = 128, 1024


@dataclass
class Options(TableOptions):
    model: str = "distilbert/distilgpt2"  # a name on the Hugging Face Hub, or a folder
    text: str = ""  # a table's column of documents (default: text, unless it has pairs or conversations)
    prompt: str = ""  # a table's column of prompts, which carry no loss (default: prompt)
    completion: str = ""  # a table's column of completions (default: completion)
    messages: str | None = None  # a table's column of conversations (default: messages, or Alpaca's columns)
    separator: str = "\n"  # goes between a prompt and its completion
    context: int | None = None  # most tokens that the model reads a row (default: 1,024; for plain text 128)
    lora: int | None = None  # train adapters of this rank, and leave the model's own weights as they are
    lora_alpha: float | None = None  # an adapter's output is scaled by this over the rank (default: twice the rank)
    lora_modules: list[str] | None = None  # the layers to adapt, by name, or all-linear (default: peft's choice)
    new_tokens: int = 64  # most tokens that --predict writes for a prompt
    temperature: float = 0.0  # of --predict and the samples; 0 takes the likeliest token


DEFAULTS = {"steps": 20, "batch_size": 4, "lr": 1e-4, "schedule": "linear", "warmup_steps": 0.1}
DEFAULTS |= {"val_fraction": 0.02, "test_fraction": 0.02, "probe_rows": 16}
DEFAULTS |= {"eval_every": 100, "checkpoint_every": 500}
MAY_CHANGE = {"predictions", "new_tokens", "temperature"}


def SAVE_FROZEN(cfg: Any) -> bool:
    """Under --lora the run folder holds the adapters alone."""
    return not cfg.lora


def load_data(cfg: Any) -> tuple[dict[str, Sequences], dict]:
    texts = corpus.read(pretrained.for_splitting(cfg))
    meta = make_meta(texts, cfg) if is_training(cfg) else cfg.meta
    if "chat" in meta:
        splits = texts.tokenize_chat(chat.Template(meta["model"], meta["chat"]), meta["context"])
    else:
        tokenizer = pretrained.load_tokenizer(meta["model"])
        splits = texts.tokenize(tokenizer, meta["context"], meta["model"]["end_token"], cfg.separator)
    if is_training(cfg):
        rows = len(splits["train"])
        log.info(f"{count(rows, 'training row')} of up to {meta['context']} tokens")
        if cfg.steps and cfg.steps * cfg.batch_size < rows:
            log.info(f"--steps {cfg.steps} uses {cfg.steps * cfg.batch_size:,} of them; --epochs 1 uses all")
    return {name: replace(split, cfg=cfg) for name, split in splits.items()}, meta


def make_meta(texts: corpus.Corpus, cfg: Any) -> dict:
    paired = "prompt" in texts.columns
    check_start(cfg, needs="model columns context", same="model lora lora_alpha lora_modules")
    if paired and cfg.meta and "prompt" in cfg.meta["columns"]:
        check_start(cfg, needs="", same="separator")
    model = cfg.meta["model"] if cfg.meta else pretrained.describe(cfg.model)
    is_chat = conversations.is_chat(texts.columns)
    if model["end_token"] is None:
        raise ValueError(f"--model {cfg.model} has no end-of-text token; give a causal language model")
    if cfg.separator != Options.separator and not paired:
        raise ValueError("--separator needs prompt and completion pairs; drop it")
    default = min(PAIR_CONTEXT if paired or is_chat else TEXT_CONTEXT, model["most_tokens"])
    context = default if cfg.context is None else cfg.context
    if not 2 <= context <= model["most_tokens"]:
        raise ValueError(f"--context must be from 2 to {model['most_tokens']} for {cfg.model}")
    meta = {"columns": texts.columns, "context": context, "digest": texts.digest(), "model": model} | texts.guesses
    if is_chat:
        meta["chat"] = (cfg.meta or {}).get("chat") or chat.describe(cfg.model)
    return meta


def build_model(cfg: Any, meta: dict) -> Any:
    if cfg.new_tokens < 1 or cfg.temperature < 0:
        raise ValueError("--new-tokens must be above 0, and --temperature 0 or more")
    lora.check_options(cfg)
    config = meta["model"]["config"]
    # BERT and its kin load as "causal" models too, but would read the answer off the next position.
    masked = config["model_type"] in pretrained.masked_model_types() and not config.get("is_decoder")
    if masked or config.get("is_encoder_decoder"):
        raise ValueError(f"--model {cfg.model} is not a causal language model; give one such as gpt2")
    model = pretrained.build("AutoModelForCausalLM", cfg, meta["model"], frozen=bool(cfg.lora))
    return lora.add_adapters(model, cfg, meta) if cfg.lora else model


def run_batch(model: Any, batch: tuple[Tensor, Tensor], cfg: Any) -> dict[str, tuple[Tensor, Tensor]]:
    inputs, targets = batch
    if LanguageRules.of(cfg).packs_rows and may_split_pass(cfg) and causal_loss.gains_from_packing(model, targets):
        loss = causal_loss.packed_loss(model, inputs, targets)
    else:
        loss = causal_loss.padded_loss(model, inputs, targets)
    return {"loss": (loss, (targets != IGNORED).sum())}


def metrics(totals: dict, meta: dict) -> dict[str, float]:
    loss, tokens = totals["loss"]
    return {"perplexity": math.exp(min(loss / tokens, 700))}


def complete(model: Any, tokenizer: Any, prompts: list[list[int]], new_tokens: int, cfg: Any, meta: dict) -> list[str]:
    """What the model writes after each prompt, up to the end of its text or its turn."""
    ends = chat.end_tokens(meta)
    room = meta["model"]["most_tokens"] - new_tokens
    backwards = TokenRows(prompt[-room:][::-1] for prompt in prompts)  # to pad on the left
    sampling = {"temperature": cfg.temperature, "top_k": 0, "top_p": 1.0} if cfg.temperature else {}
    with_tags = "chat" in meta and LanguageRules.of(cfg).learns_special_tokens  # such as those around reasoning
    texts: dict[int, str] = {}
    for rows in backwards.batches_by_length(rows_a_pass(cfg)):
        ids = backwards.padded(rows, -1).flip(1).to(model.device)
        with without_cudnn_attention():
            output = model.generate(
                input_ids=ids.where(ids >= 0, ends[0]),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=new_tokens,
                eos_token_id=ends,
                pad_token_id=ends[0],
                repetition_penalty=1.0,  # some models ship with another
                do_sample=bool(sampling),
                **sampling,
            )
        for row, new in zip(rows, output[:, ids.shape[1] :].tolist(), strict=True):
            written = list(itertools.takewhile(lambda token: token not in ends, new))
            texts[row] = corpus.decode_after(tokenizer, prompts[row], written, with_tags)
    return [texts[row] for row in range(len(prompts))]


def preview(model: Any, batch: Any, totals: dict, cfg: Any, meta: dict) -> dict[str, str]:
    tokenizer, (inputs, targets) = pretrained.load_tokenizer(meta["model"]), batch
    first_target = int((targets[0] != IGNORED).int().argmax())
    has_prompt = "prompt" in meta["columns"] or "chat" in meta
    prompt = inputs[0, : first_target + 1 if has_prompt else 16].tolist()
    new_tokens = min(cfg.new_tokens, 24, meta["model"]["most_tokens"] // 2)
    [text] = complete(model, tokenizer, [prompt], new_tokens, cfg, meta)
    return {"sample": printable(f"{tokenizer.decode(prompt)}>>>{text.rstrip()}")}


def answer(model: Any, asked: Table | list[str], cfg: Any, meta: dict) -> list[str]:
    most = meta["model"]["most_tokens"]
    if cfg.new_tokens >= most:
        raise ValueError(f"--new-tokens must be below {most} for this model")
    tokenizer = pretrained.load_tokenizer(meta["model"])
    ids = prompts.tokenize(asked, tokenizer, cfg, meta)
    if cut := sum(len(prompt) > most - cfg.new_tokens for prompt in ids):
        log.info(f"kept the last {most - cfg.new_tokens} tokens of {count(cut, 'long prompt')}")
    return complete(model, tokenizer, ids, cfg.new_tokens, cfg, meta)


def infer(model: Any, inputs: Any, cfg: Any, meta: dict) -> str | list[str]:
    """What the model writes after a text or a conversation, or after each of a list or of a DataFrame's rows."""
    single = prompts.is_single(inputs)
    texts = answer(model, prompts.from_values([inputs] if single else inputs, cfg, meta), cfg, meta)
    return texts[0] if single else texts


def predict(model: Any, cfg: Any, meta: dict) -> None:
    """--predict is a table like the training data, a text file with a prompt a line, or the prompt itself."""
    asked = prompts.read(cfg, meta)
    texts = answer(model, asked, cfg, meta)
    if isinstance(asked, Table):
        write_predictions(cfg, {"prediction": texts}, asked)
    elif corpus.names_a_file(cfg.predict) or cfg.predictions:
        write_predictions(cfg, {"prompt": asked, "prediction": texts})
    else:
        lead = "" if "chat" in meta else cfg.predict + prompts.ending(cfg, meta)
        print(printable(lead + texts[0]))


def export(model: Any, folder: Path, cfg: Any, meta: dict) -> None:
    if cfg.lora:
        lora.export(model, folder)
        pretrained.export_tokenizer(folder, cfg, meta)
        return
    if "chat" in meta:  # so that `generate` stops at the end of a turn
        model.generation_config.eos_token_id = chat.end_tokens(meta)
    pretrained.export(model, folder, cfg, meta)
