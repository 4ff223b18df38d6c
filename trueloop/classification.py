"""What every classifier needs: a label map, scores, a confusion matrix to look at, and probabilities.

load_data   meta = {"labels": label_map(labels of every split)};  encode_labels(labels, meta["labels"])
run_batch   return classification_pairs(logits, targets, model.training)
metrics     return classification_metrics(totals)
preview     return confusion_preview(totals, meta["labels"])
predict     write_predictions(cfg, probability_columns(logits, meta["labels"]), table)
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trueloop.tables.numeric import NUMBER
from trueloop.tables.table import listing, shorten

MAX_CLASSES = 50_000
MAX_MATRIX_CLASSES = 1_000  # a confusion matrix grows with the square
MAX_SHOWN_CLASSES = 30
MAX_PROBABILITY_COLUMNS = 100


def label_map(labels: Iterable[str]) -> list[str]:
    """The classes in a fixed order, for meta. Give it all splits: a class may be missing from any one."""
    classes = sorted(set(labels), key=label_order)
    if len(classes) < 2:
        raise ValueError(f"a classifier needs two classes or more, and the data has only {listing(classes)}")
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"the labels have {len(classes):,} classes; the limit is {MAX_CLASSES:,}")
    return classes


def label_order(label: str) -> tuple[float, str, str]:
    """Numbers by value, then words."""
    number = label.replace(",", ".")
    return float(number) if NUMBER.fullmatch(number) else float("inf"), label.casefold(), label


def look_up(labels: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Each label's index in `known`, or -1. TRUE finds true, as spreadsheets change such spellings."""
    exact = {label: index for index, label in enumerate(known)}
    loose = {loosely(label): index for label, index in exact.items()}
    found = {label: exact.get(label, loose.get(loosely(label), -1)) for label in set(labels)}
    return np.array([found[label] for label in labels], dtype=np.int64)


def loosely(label: str) -> str | float:
    number = label.replace(",", ".")
    return float(number) if NUMBER.fullmatch(number) else label.casefold()


def encode_labels(labels: Sequence[str], classes: Sequence[str], where: Callable[[int], str] | None = None) -> Tensor:
    """Class indices. `where`, such as `Table.where`, names the place of a label that is not in the map."""
    indices = look_up(labels, classes)
    if (indices < 0).any():
        row = int(indices.argmin())
        place = f"{where(row)}: " if where else ""
        raise ValueError(f"{place}the label {shorten(labels[row])!r} is not one of this model's: {listing(classes)}")
    return torch.from_numpy(indices)


def classification_pairs(
    logits: Tensor, targets: Tensor, training: bool = False, label_smoothing: float = 0.0
) -> dict[str, tuple[Tensor, int]]:
    """The (sum, count) pairs of loss and accuracy; in evaluation also the counts behind macro-F1."""
    rows, classes = logits.shape
    guesses = logits.argmax(-1)
    loss = F.cross_entropy(logits.float(), targets, reduction="sum", label_smoothing=label_smoothing * training)
    pairs = {"loss": (loss, rows), "accuracy": ((guesses == targets).sum(), rows)}
    if not training:
        tallies = [each.bincount(minlength=classes) for each in (targets[guesses == targets], targets, guesses)]
        pairs["class_counts"] = (torch.stack(tallies), rows)
        if classes <= MAX_MATRIX_CLASSES:
            cells = (targets * classes + guesses).bincount(minlength=classes**2)
            pairs["confusion"] = (cells.view(classes, classes), rows)
    return pairs


def classification_metrics(totals: Mapping[str, Any]) -> dict[str, float]:
    """Macro-F1 over the classes that occur or are predicted, as scikit-learn takes it."""
    right, true, guessed = np.asarray(totals["class_counts"][0], dtype=np.float64)
    seen = true + guessed > 0
    return {"macro_f1": float(np.mean(2 * right[seen] / (true + guessed)[seen]))}


def confusion_preview(totals: Mapping[str, Any], classes: Sequence[str]) -> dict[str, str | Tensor]:
    """The confusion matrix for TensorBoard: a table with names, or for many classes an image."""
    if "confusion" not in totals:
        return {}
    matrix = np.asarray(totals["confusion"][0])
    if len(classes) > MAX_SHOWN_CLASSES:
        shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
        return {"confusion": 1 - torch.tensor(shares, dtype=torch.float32)[None]}
    names = [shorten(label, 16) for label in classes]
    rows = [["true \\ predicted", *names]]
    rows += [[name, *(f"{cell:.0f}" for cell in row)] for name, row in zip(names, matrix, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return {"confusion": "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)}


def probability_columns(logits: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """For `write_predictions`: the likeliest label, its probability, and (up to 100) that of each class."""
    probabilities = logits.double().softmax(-1).cpu().numpy()
    columns: dict[str, Any] = {"prediction": [classes[index] for index in probabilities.argmax(1)]}
    probabilities = probabilities.round(6)
    columns["probability"] = probabilities.max(1)
    if len(classes) <= MAX_PROBABILITY_COLUMNS:
        columns |= {f"p_{label}": probabilities[:, index] for index, label in enumerate(classes)}
    return columns
