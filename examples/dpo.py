"""Direct preference optimization (Rafailov et al., 2023), which makes a better answer likelier than a worse one.

    python train.py --task examples/dpo.py --model models/chat --data preferences.jsonl --out runs/dpo
    trueloop merge runs/dpo models/dpo

It reads a table with TRL's columns `prompt`, `chosen` and `rejected`. Each holds a text or a list of messages, which go
through the model's chat template. The reference is the model with its adapters switched off, so no second model is
loaded. To follow a LoRA run with DPO, merge that run first, so that it becomes the reference.

The loss starts at ln 2, or 0.693. `accuracy` is the share of pairs in which the chosen answer has gained on the
rejected one.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from tasks import finetune
from tasks.finetune import MAY_CHANGE, SAVE_FROZEN, export, infer, predict  # noqa: F401
from trueloop.language import chat, conversations, corpus, pretrained
from trueloop.tables.reader import Table, data_facts, load_splits

DEFAULTS = {"epochs": 1, "batch_size": 8, "lr": 2e-4, "lora": 8, "context": 1024, "probe_rows": 64}


@dataclass
class Options(finetune.Options):
    beta: float = 0.1  # a higher value keeps the model nearer to the reference


class Pairs:
    """A batch holds the chosen answers, and then the rejected ones."""

    def __init__(self, table: Table, template: chat.Template, context: int) -> None:
        sides = [conversations.read(table, {"question": "prompt", "answer": side}) for side in ("chosen", "rejected")]
        self.rows, self.count = corpus.chats(template.rows(sides[0] + sides[1]), context, table.source), len(table)
        if len(self.rows) != 2 * self.count or not all(each.answer_turns() for each in sides[0] + sides[1]):
            raise ValueError(f"each row of {table.source} needs one chosen answer and one rejected answer")

    def __len__(self) -> int:
        return self.count

    def __getitems__(self, rows: list[int]) -> Any:
        return self.rows.__getitems__([*rows, *(row + self.count for row in rows)])


def load_data(cfg: Any) -> tuple[dict, dict]:
    tables = load_splits(cfg, {"--prompt": "prompt"})
    meta = cfg.meta or {"model": pretrained.describe(cfg.model), "chat": chat.describe(cfg.model), "columns": {}}
    template, context = chat.Template(meta["model"], meta["chat"]), min(cfg.context, meta["model"]["most_tokens"])
    return {name: Pairs(table, template, context) for name, table in tables.items()}, meta | data_facts(tables, cfg)


def build_model(cfg: Any, meta: dict) -> nn.Module:
    model = finetune.build_model(cfg, meta)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0  # its noise would drown the difference from the reference
    return model


def log_likelihoods(model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    logits = model(input_ids=inputs, use_cache=False).logits.float()
    return -F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets).sum(1)


def run_batch(model: Any, batch: Any, cfg: Any) -> dict:
    with torch.no_grad(), model.disable_adapter():
        reference = log_likelihoods(model, *batch)
    chosen, rejected = (log_likelihoods(model, *batch) - reference).chunk(2)
    margins = cfg.beta * (chosen - rejected)
    return {"loss": (-F.logsigmoid(margins).sum(), len(margins)), "accuracy": ((margins > 0).sum(), len(margins))}
