"""What every classifier needs: a label map, scores, a confusion matrix to look at, and probabilities.

load_data   meta = {"labels": label_map(labels of every split)};  encode_labels(labels, meta["labels"])
            warn_of_unseen_labels({"train": labels, "test": labels})
run_batch   return classification_pairs(logits, targets, model.training)
metrics     return classification_metrics(totals)
preview     return confusion_preview(totals, meta["labels"])
predict     write_predictions(cfg, probability_columns(logits, meta["labels"]), table)
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from trueloop.messages import printable, warn
from trueloop.tasklib.wording import count, listing, shorten

NUMBERED = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?")  # a label that is a number
A_LIST = re.compile(r"""[\[{](?=.*[\]}]$).*([,;]|['"0-9.] ['"0-9])""")  # of two items or more, as programs write it
BETWEEN_LABELS = re.compile(r"(?<!\d),|,(?!\d)|[;|/+&<>#]")  # not a decimal comma
MAX_CLASSES = 50_000
MAX_MATRIX_CLASSES = 1_000
MAX_MATRIX_SIDE = 100  # a confusion matrix grows with the square, so past this neighbouring classes share a cell
MAX_AUC_CLASSES = 100  # an exact AUC keeps rows x classes scores
MAX_SHOWN_CLASSES = 30
MAX_PROBABILITY_COLUMNS = 100
CHUNK_CELLS = 1 << 22  # probabilities in memory at a time


def label_map(labels: Iterable[str]) -> list[str]:
    """The classes in a fixed order, for meta. Give it all splits: a class may be missing from any one."""
    classes = sorted(set(labels), key=label_order)
    if len(classes) < 2:
        raise ValueError(f"a classifier needs two classes or more, and the data has only {listing(classes)}")
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"the labels have {len(classes):,} classes; the limit is {MAX_CLASSES:,}")
    return classes


def refuse_lists(labels: Iterable[str], target: str, declared: bool = False) -> None:
    """Each set of labels would become a class. Where they are `declared` as classes, only brackets make a list."""
    labels = sorted(set(labels))
    bracketed = next(filter(A_LIST.match, labels), None)
    if found := bracketed or (None if declared else joined_label(labels)):
        other = "" if bracketed else ", or set --problem if each cell is one class or one number"
        raise ValueError(
            f"{target} holds a list of several labels a row, such as {shorten(found)!r}, and this task learns one; "
            f"train a run for each label, on a column of yes and no{other}"
        )


def joined_label(labels: list[str]) -> str | None:
    """One that is several. The parts of a list recur, and change places; the words of a name keep theirs."""
    for between, is_plain in ((BETWEEN_LABELS, False), (re.compile(r"[\s,]"), True)):
        parts = [list(filter(None, (part.strip(" ()'\"") for part in between.split(label)))) for label in labels]
        counts = Counter(part for each in parts for part in set(each))
        moving = {part for each in parts for part in each[:1]} & {part for each in parts for part in each[1:]}
        if is_plain:  # names have spaces too, and numbers commas
            if has_fixed_places(parts) or sum(counts[part] for part in moving) <= counts.total() / 2:
                return None
            moving &= {part for each in parts for part in each[-1:]}  # a word such as "very" ends no name
        for label, each in zip(labels, parts, strict=True):
            recurs = all(part in moving if is_plain else counts[part] > 1 for part in each)
            if len(set(each)) > 1 and recurs and moving.intersection(each):
                return label
    return None


def has_fixed_places(parts: list[list[str]]) -> bool:
    """A list has no use for one part twice, but a number such as 1,1 has, and so have pairs such as "low low"."""
    repeating = [each for each in parts if len(set(each)) < len(each)]
    are_of_one_length = len(set(map(len, parts))) == 1
    return any(are_of_one_length or all(map(str.isdecimal, each)) for each in repeating)


def warn_of_unseen_labels(labels: Mapping[str, Iterable[str]]) -> None:
    """Warn of held-out labels that no training row has. `labels` holds each split's, a label a row."""
    if "train" not in labels:
        return
    trained = set(labels["train"])
    for split in [split for split in labels if split != "train"]:
        unseen = Counter(label for label in labels[split] if label not in trained)
        if unseen:
            warn(
                f"the {split} split has {count(unseen.total(), 'row')} with a label that training never saw "
                f"({listing(sorted(unseen, key=label_order), 5)}), which the model cannot get right; "
                f"check the spelling against {listing(sorted(trained, key=label_order), 5)}"
            )


def label_order(label: str) -> tuple[float, str, str]:
    """Numbers by value, then words."""
    return float(label.replace(",", ".")) if NUMBERED.fullmatch(label) else float("inf"), label.casefold(), label


def look_up(labels: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Each label's index in `known`, or -1. TRUE finds true, as spreadsheets change such spellings."""
    exact = {label: index for index, label in enumerate(known)}
    loose = {loosely(label): index for label, index in exact.items()}
    found = {label: exact.get(label, loose.get(loosely(label), -1)) for label in set(labels)}
    return np.array([found[label] for label in labels], dtype=np.int64)


def loosely(label: str) -> str | float:
    return float(label.replace(",", ".")) if NUMBERED.fullmatch(label) else label.casefold()


def as_values(labels: Sequence[str], classes: Sequence[str]) -> list[Any]:
    """Labels as a program has them: whole numbers, or booleans, where all the classes are such."""
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in classes):
        return list(map(int, labels))
    if sorted(label.casefold() for label in classes) == ["false", "true"]:
        return [label.casefold() == "true" for label in labels]
    return list(labels)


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
        ones = torch.ones_like(targets)
        tallies = [tally(targets, (guesses == targets).long(), classes)]
        tallies += [tally(targets, ones, classes), tally(guesses, ones, classes)]
        pairs["class_counts"] = (torch.stack(tallies), rows)
        if classes <= MAX_MATRIX_CLASSES:
            group = math.ceil(classes / MAX_MATRIX_SIDE)
            side = math.ceil(classes / group)
            cells = tally(targets // group * side + guesses // group, ones, side**2)
            pairs["confusion"] = (cells.view(side, side), rows)
    return pairs


def tally(indices: Tensor, amounts: Tensor, size: int) -> Tensor:
    """As `bincount`, which would make the host wait for a GPU to learn the result's size."""
    return amounts.new_zeros(size).index_add_(0, indices, amounts)


def brier_pair(logits: Tensor, labels: Tensor) -> dict[str, tuple[Tensor, int]]:
    """The squared distance of the probabilities from the truth."""
    probabilities = logits.float().softmax(-1)
    of_truth = probabilities.gather(1, labels[:, None])[:, 0]
    return {"brier": ((probabilities.square().sum(1) - 2 * of_truth + 1).sum(), len(labels))}


def auc_rows(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Add these to the pairs in evaluation, and `classification_metrics` gives `auc` too."""
    if logits.size(1) > MAX_AUC_CLASSES:
        return {}
    return {"_log_probabilities": logits.float().log_softmax(-1), "_targets": targets}


def classification_metrics(totals: Mapping[str, Any]) -> dict[str, float]:
    """Macro-F1 over the classes that occur or are predicted, as scikit-learn takes it; with `auc_rows`, the AUC."""
    right, true, guessed = np.asarray(totals["class_counts"][0], dtype=np.float64)
    seen = true + guessed > 0
    scores = {"macro_f1": float(np.mean(2 * right[seen] / (true + guessed)[seen]))}
    if "_targets" in totals and np.count_nonzero(true) > 1:
        scores["auc"] = macro_auc(np.asarray(totals["_log_probabilities"]), np.asarray(totals["_targets"]))
    return scores


def macro_auc(log_probabilities: np.ndarray, targets: np.ndarray) -> float:
    """The area under the ROC curve of each class that occurs against the rest, averaged."""
    if log_probabilities.shape[1] == 2:  # the odds still tell rows apart whose probabilities round to 1
        return auc(log_probabilities[:, 1] - log_probabilities[:, 0], targets == 1)
    return float(np.mean([auc(log_probabilities[:, int(each)], targets == each) for each in np.unique(targets)]))


def auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive row outranks a negative one, with half for a tie (Mann and Whitney's U)."""
    ranks = pd.Series(scores, dtype=np.float64).rank().to_numpy()
    positives = int(positive.sum())
    wins = ranks[positive].sum() - positives * (positives + 1) / 2
    return float(wins / (positives * (len(scores) - positives)))


def confusion_preview(totals: Mapping[str, Any], classes: Sequence[str]) -> dict[str, str | Tensor]:
    """The confusion matrix for TensorBoard: a table with names, or for many classes an image."""
    if "confusion" not in totals:
        return {}
    matrix = np.asarray(totals["confusion"][0])
    if len(classes) > MAX_SHOWN_CLASSES:
        shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
        return {"confusion": 1 - torch.tensor(shares, dtype=torch.float32)[None]}
    names = [printable(shorten(label, 16)) for label in classes]
    rows = [["true \\ predicted", *names]]
    rows += [[name, *(f"{cell:.0f}" for cell in row)] for name, row in zip(names, matrix, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return {"confusion": "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)}


def probability_columns(logits: Tensor | Iterable[Tensor], classes: Sequence[str]) -> dict[str, Any]:
    """For `write_predictions`: the likeliest label, its probability, and (up to 100) that of each class.

    Given a generator of batches, it never holds rows x classes numbers that it does not write.
    """
    shown = classes if len(classes) <= MAX_PROBABILITY_COLUMNS else []
    guesses, kept = [], []
    for batch in [logits] if isinstance(logits, Tensor) else logits:
        for chunk in batch.split(max(CHUNK_CELLS // len(classes), 1)):
            probabilities = chunk.cpu().double().softmax(-1).numpy()
            guesses += [classes[index] for index in probabilities.argmax(1)]
            kept.append(np.column_stack([probabilities.max(1), probabilities[:, : len(shown)]]).round(6))
    names = ["probability", *(f"p_{label}" for label in shown)]
    return {"prediction": guesses} | dict(zip(names, np.concatenate(kept).T, strict=True))
