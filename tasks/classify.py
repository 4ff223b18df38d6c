"""Label texts by fine-tuning a Hugging Face encoder.

python train.py --task classify --data reviews.csv --text review --target stars --out runs/reviews
python train.py --out runs/reviews --predict new_reviews.csv
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueloop import classification
from trueloop.batching import TokenRows, may_split_pass, rows_a_pass, static_shapes
from trueloop.language import pretrained
from trueloop.tables.predictions import write_predictions
from trueloop.tables.reader import Table, TableOptions, digest, load_splits, read_table, reading_facts
from trueloop.tables.table import count, listing, log
from trueloop.text.attention import without_cudnn_attention

PADDING = -1  # in a batch; the model's own id for it may also occur in a text
PLAIN_ENCODERS = {"albert", "bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"}
CALL_COST = 100  # on a CPU, one more call of the model costs about as much as this many tokens


@dataclass
class Options(TableOptions):
    text: str = "text"  # the column that the model reads
    target: str = "label"  # the column of labels
    model: str = "sentence-transformers/all-MiniLM-L6-v2"  # a name on the Hugging Face Hub, or a folder
    max_tokens: int = 128  # a longer text is cut to this
    frozen: float = 0.5  # share of the layers, from the input up, that keep their weights; 0 trains all


DEFAULTS = {"epochs": 2, "lr": 4e-4, "schedule": "linear", "warmup_steps": 0.1}
DEFAULTS |= {"eval_every": 500, "probe_rows": 256, "checkpoint_every": 500}
MAY_CHANGE = {"predictions"}
export = pretrained.export


@dataclass
class Texts:
    tokens: TokenRows
    labels: Tensor
    cfg: Any = None  # decides how far a batch is padded

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        return self.tokens.padded(rows, PADDING, self.tokens.width(rows, self.cfg)), self.labels[rows]


def encode(table: Table, tokenizer: Any, cfg: Any, meta: dict) -> TokenRows:
    tokenizer.enable_truncation(cfg.max_tokens)
    rows, cut = [], 0
    for encoding in pretrained.tokenize(tokenizer, table.text(meta["text"])):
        rows.append(encoding.ids or [meta["model"]["config"]["pad_token_id"]])
        cut += bool(encoding.overflowing)
    if cut:
        log.info(f"{table.source}: cut {count(cut, 'text')} of {len(rows):,} to --max-tokens {cfg.max_tokens}")
    return TokenRows(rows)


def in_order_of_head(labels: list[str], id2label: dict[str, str]) -> list[str]:
    """A pretrained head of the right size is kept, so each label that it knows goes to the output that means it."""
    names = [str(id2label[index]) for index in sorted(id2label, key=int)]
    if len(names) != len(labels) or (names[0] == "LABEL_0" and not set(names) & set(labels)):
        return labels
    places = classification.look_up(labels, names).tolist()
    known = {place: label for place, label in zip(places, labels, strict=True) if place >= 0}
    others = (label for label in labels if label not in known.values())
    ordered = [known[place] if place in known else next(others) for place in range(len(names))]
    log.info(f"the model's head is kept: its outputs {listing(names)} stand for {listing(ordered)}")
    return ordered


def make_meta(tables: dict[str, Table], cfg: Any) -> dict:
    text, target = tables["train"].find(cfg.text), tables["train"].find(cfg.target)
    if text == target:
        raise ValueError(f"--text and --target are both the column {text!r}; change one")
    labels = classification.label_map(label for table in tables.values() for label in table.labels(target))
    log.info(f"text {text!r}; target {target!r}, with the labels {listing(labels)}")
    model = pretrained.describe(cfg.model, problem_type="single_label_classification")
    if cfg.run_format > 1:  # older runs sorted the labels, whatever the head
        labels = in_order_of_head(labels, model["config"].get("id2label") or {})
    model["config"]["id2label"] = dict(enumerate(labels))
    model["config"]["label2id"] = {label: index for index, label in enumerate(labels)}
    if not 3 <= cfg.max_tokens <= model["most_tokens"]:
        raise ValueError(f"--max-tokens must be from 3 to {model['most_tokens']} for {cfg.model}")
    classification.warn_of_unseen_labels({split: table.labels(target) for split, table in tables.items()})
    meta = {"text": text, "target": target, "labels": labels, "digest": digest(tables.values()), "model": model}
    return meta | reading_facts(tables["train"], cfg)


def load_data(cfg: Any) -> tuple[dict[str, Texts], dict]:
    columns = cfg.meta or {"text": cfg.text, "target": cfg.target}
    tables = load_splits(cfg, {"--text": columns["text"], "--target": columns["target"]})
    meta = cfg.meta or make_meta(tables, cfg)
    tokenizer = pretrained.load_tokenizer(meta["model"])
    splits = {}
    for split, table in tables.items():
        labels = classification.encode_labels(table.labels(meta["target"]), meta["labels"], table.where)
        splits[split] = Texts(encode(table, tokenizer, cfg, meta), labels, cfg)
    return splits, meta


def build_model(cfg: Any, meta: dict) -> Any:
    if not 0 <= cfg.frozen < 1:
        raise ValueError(f"--frozen must be from 0 to below 1, not {cfg.frozen}")
    model = pretrained.build("AutoModelForSequenceClassification", cfg, meta["model"])
    if cfg.frozen:
        pretrained.freeze_lower_layers(model, cfg.frozen)
    return model


def logits_of(model: Any, ids: Tensor, static: bool = False) -> Tensor:
    real = ids != PADDING
    mask = real.long()
    if static and pretrained.is_among(model, PLAIN_ENCODERS) and not getattr(model.config, "is_decoder", False):
        # Given a flat mask, transformers waits for the device to learn whether it hides anything.
        mask = real[:, None, None, :].expand(-1, 1, ids.shape[1], -1)
    return model(input_ids=ids.masked_fill(~real, model.config.pad_token_id), attention_mask=mask).logits


def logits_by_length(model: Any, ids: Tensor) -> Tensor:
    """The same logits from a few calls, each on rows of like length, so that little goes on padding."""
    lengths, order = (ids != PADDING).sum(dim=1).sort(descending=True, stable=True)
    groups = [ids[order[rows], : lengths[rows.start]] for rows in length_groups(lengths.tolist())]
    return torch.cat([logits_of(model, group) for group in groups])[order.argsort()]


def length_groups(lengths: list[int]) -> list[slice]:
    """Cut falling lengths wherever the padding saved on the rest outweighs another call."""
    starts = [0]
    for row, length in enumerate(lengths):
        width = lengths[starts[-1]]
        if length < 0.7 * width and (width - length) * (len(lengths) - row) > CALL_COST:
            starts.append(row)
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], len(lengths)], strict=True)]


def run_batch(model: Any, batch: tuple[Tensor, Tensor], cfg: Any) -> dict[str, tuple[Tensor, int]]:
    ids, labels = batch
    logits = logits_by_length(model, ids) if may_split_pass(cfg) else logits_of(model, ids, static_shapes(cfg))
    return classification.classification_pairs(logits, labels, model.training)


def metrics(totals: dict, meta: dict) -> dict[str, float]:
    return classification.classification_metrics(totals)


def preview(model: Any, batch: Any, totals: dict, cfg: Any, meta: dict) -> dict[str, str | Tensor]:
    return classification.confusion_preview(totals, meta["labels"])


def predict(model: Any, cfg: Any, meta: dict) -> None:
    table = read_table(cfg.predict, cfg, expect=[meta["text"]])
    tokens = encode(table, pretrained.load_tokenizer(meta["model"]), cfg, meta)
    batches = list(tokens.batches_by_length(rows_a_pass(cfg)))
    logits = (logits_of(model, tokens.padded(rows, PADDING).to(model.device)) for rows in batches)
    with without_cudnn_attention():  # each batch has another length
        columns = classification.probability_columns(logits, meta["labels"])
    file_order = np.concatenate(batches).argsort()
    write_predictions(cfg, {name: [cells[row] for row in file_order] for name, cells in columns.items()}, table)
