"""Label or rate texts by fine-tuning a Hugging Face encoder.

python train.py --task classify --data reviews.csv --text review --target stars --out runs/reviews
python train.py --out runs/reviews --predict new_reviews.csv
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from trueloop import classification
from trueloop.batching import TokenRows, may_split_pass, rows_a_pass, static_shapes
from trueloop.language import pretrained, ratings
from trueloop.rules.texts import LanguageRules
from trueloop.tables.features import in_one_case
from trueloop.tables.frames import from_frame
from trueloop.tables.groups import find_group
from trueloop.tables.predictions import write_predictions
from trueloop.tables.reader import (
    Table,
    TableOptions,
    data_facts,
    read_sources,
    read_table,
    split_rows,
    without_hidden_splits,
)
from trueloop.tables.table import count, listing, log, tidy
from trueloop.tables.target import encode_target, with_targets
from trueloop.tasklib.splits import Splits, is_training, keys_of
from trueloop.tasklib.warm_start import check_start, fitting_the_start
from trueloop.text.attention import without_cudnn_attention

PADDING = -1  # in a batch; the model's own id for it may also occur in a text
PLAIN_ENCODERS = {"albert", "bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"}
CALL_COST = 100  # on a CPU, one more call of the model costs about as much as this many tokens


@dataclass
class Options(TableOptions):
    text: str = "text"  # the column that the model reads
    target: str = "label"  # the column of labels, or of ratings
    problem: Literal["classification", "regression"] | None = None  # (default: regression for numbers with fractions)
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
    reach = pretrained.reach(cfg.max_tokens, whole=not LanguageRules.of(cfg).cuts_before_tokenizing)
    for encoding in pretrained.tokenize(tokenizer, [text[:reach] for text in table.text(meta["text"])]):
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


def read_splits(cfg: Any) -> tuple[Splits[Table], str, str, bool]:
    """The rows, the names of the text and the target, and whether that is a quantity."""
    text, target = (cfg.text, cfg.target) if is_training(cfg) else (cfg.meta["text"], cfg.meta["target"])
    sources = read_sources(cfg, [text, target])
    text, target = sources["train"].find(text, "--text"), sources["train"].find(target, "--target")
    if text == target:
        raise ValueError(f"--text and --target are both the column {text!r}; change one")
    if not cfg.meta and LanguageRules.of(cfg).refuses_lists_of_labels:
        classification.refuse_lists(sources["train"].labels(target), f"--target {target}", declared=bool(cfg.problem))
    rated = "mean" in cfg.meta if cfg.meta else ratings.is_quantity(sources["train"], target, cfg)
    sources = without_hidden_splits(sources, [text, target], cfg)
    sources = {split: with_targets(table.without_blanks([text]), target, rated) for split, table in sources.items()}

    def keys(table: Table) -> np.ndarray:
        return keys_of(tidy(cell).casefold() for cell in table.text(text))  # many models read no case

    group = find_group(sources["train"], cfg, [text])
    return split_rows(sources, pretrained.for_splitting(cfg), keys, group), text, target, rated


def plan_labels(tables: dict[str, Table], text: str, target: str, cfg: Any) -> dict:
    written = [label for table in tables.values() for label in table.labels(target)]
    spelt = dict(zip(written, in_one_case(written, tables["train"], target, cfg), strict=True))
    labels = classification.label_map(spelt.values())
    log.info(f"text {text!r}; target {target!r}, with the labels {listing(labels)}")
    model = pretrained.describe(cfg.model, problem_type="single_label_classification")
    if LanguageRules.of(cfg).labels_follow_the_head:
        labels = in_order_of_head(labels, model["config"].get("id2label") or {})
    by_split = {split: [spelt[label] for label in table.labels(target)] for split, table in tables.items()}
    classification.warn_of_unseen_labels(by_split)
    # A resume hashes the keys in this order.
    return {"text": text, "target": target, "labels": labels, "digest": "", "model": with_outputs(model, labels)}


def plan_rating(tables: dict[str, Table], text: str, target: str, cfg: Any) -> dict:
    log.info(f"text {text!r}; target {target!r}, a quantity (--problem)")
    plan = ratings.plan(tables["train"], target, cfg)
    output = f"({target} - {plan['mean']:.9g}) / {plan['std']:.9g}"  # what transformers will say that it shows
    return plan | {"model": with_outputs(pretrained.describe(cfg.model, problem_type="regression"), [output])}


def with_outputs(model: dict, names: list[str]) -> dict:
    model["config"]["id2label"] = dict(enumerate(names))
    model["config"]["label2id"] = {name: index for index, name in enumerate(names)}
    return model


def load_data(cfg: Any) -> tuple[dict[str, Texts], dict]:
    check_start(cfg, needs="text target model", kept="problem", same="model")
    tables, text, target, rated = read_splits(cfg)
    plan = cfg.meta or (plan_rating if rated else plan_labels)(tables, text, target, cfg)
    meta: dict = plan | {"text": text, "target": target} | data_facts(tables, cfg)
    if not 3 <= cfg.max_tokens <= meta["model"]["most_tokens"]:
        raise ValueError(f"--max-tokens must be from 3 to {meta['model']['most_tokens']} for {cfg.model}")
    tokenizer = pretrained.load_tokenizer(meta["model"])
    with fitting_the_start(cfg):
        targets = {split: encode_target(table, meta, cfg) for split, table in tables.items()}
    splits = {split: Texts(encode(table, tokenizer, cfg, meta), targets[split], cfg) for split, table in tables.items()}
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
    if labels.is_floating_point():
        return ratings.pairs(logits, labels)
    return classification.classification_pairs(logits, labels, model.training)


def metrics(totals: dict, meta: dict) -> dict[str, float]:
    return ratings.metrics(totals, meta) if "mean" in meta else classification.classification_metrics(totals)


def preview(model: Any, batch: Any, totals: dict, cfg: Any, meta: dict) -> dict[str, str | Tensor]:
    return classification.confusion_preview(totals, meta.get("labels", []))


def answer(model: Any, table: Table, cfg: Any, meta: dict) -> dict[str, list[Any]]:
    tokens = encode(table, pretrained.load_tokenizer(meta["model"]), cfg, meta)
    batches = list(tokens.batches_by_length(rows_a_pass(cfg)))
    logits = (logits_of(model, tokens.padded(rows, PADDING).to(model.device)) for rows in batches)
    with without_cudnn_attention():  # each batch has another length
        if "mean" in meta:
            outputs = torch.cat(list(logits))[:, 0].cpu().double().numpy()
            columns = {"prediction": meta["mean"] + meta["std"] * outputs}
        else:
            columns = classification.probability_columns(logits, meta["labels"])
    file_order = np.concatenate(batches).argsort()
    return {name: [cells[row] for row in file_order] for name, cells in columns.items()}


def infer(model: Any, inputs: str | Iterable[str] | pd.DataFrame, cfg: Any, meta: dict) -> pd.DataFrame:
    """The prediction for each text, and for labels their probabilities. A Series or a DataFrame keeps its index."""
    if not isinstance(inputs, pd.DataFrame):
        inputs = pd.Series(inputs if isinstance(inputs, str | pd.Series) else list(inputs)).to_frame(meta["text"])
    answers = pd.DataFrame(answer(model, from_frame(inputs, cfg), cfg, meta), index=inputs.index)
    if "labels" in meta:
        answers["prediction"] = classification.as_values(answers["prediction"].tolist(), meta["labels"])
    return answers


def predict(model: Any, cfg: Any, meta: dict) -> None:
    table = read_table(cfg.predict, cfg, expect=[meta["text"]])
    write_predictions(cfg, answer(model, table, cfg, meta), table)
