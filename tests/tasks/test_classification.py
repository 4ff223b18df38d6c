"""What the classifiers share, and that the table tasks' passes never wait for the device."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix, roc_auc_score
from test_forecast import waves
from test_tabular import save, shop
from torch.utils._python_dispatch import TorchDispatchMode

from tasks import forecast, tabular
from trueloop import classification

WAITING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class Waits(TorchDispatchMode):
    """Notes the operations whose result the host must wait for."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if WAITING.intersection(operation.tags):
            self.found.append(str(operation))
        return operation(*args, **(kwargs or {}))


def guesses(rows, classes):
    generator = torch.Generator().manual_seed(0)
    targets = torch.randint(classes, (rows,), generator=generator)
    return (torch.randn(rows, classes, generator=generator) + torch.eye(classes)[targets]).round(), targets


@pytest.mark.parametrize(
    "wait", [lambda x: x[x > 0], torch.bincount, torch.nonzero, lambda x: x.sum().item(), lambda x: bool(x[0])]
)
def test_the_watch_sees_each_kind_of_wait(wait):
    with Waits() as waits:
        wait(torch.arange(3))
    assert waits.found


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("task", "frame", "flags"),
    [
        (tabular, shop(), {"target": "grade", "dropout": 0.1}),
        (tabular, shop(), {"target": "price", "frequencies": 2}),
        (tabular, shop(), {"target": "grade", "members": 1, "bins": 0}),
        (forecast, waves().drop(20), {"lookback": 12, "horizon": 4, "width": 2}),
    ],
)
def test_a_pass_reads_no_value_back(tmp_path, task, frame, flags, training):
    usual = {"seed": 0, "val_fraction": 0.2, "test_fraction": 0.2, "meta": None, "new_data": False}
    usual |= {"run_format": 3}
    cfg = SimpleNamespace(**vars(task.Options()) | usual | flags, data=str(save(frame, tmp_path / "a.csv")))
    splits, meta = task.load_data(cfg)
    model, batch = task.build_model(cfg, meta).train(training), splits["train"][:16]
    with Waits() as waits:
        task.run_batch(model, batch, cfg)["loss"][0].backward()
    assert waits.found == []


@pytest.mark.parametrize("classes", [3, 100, 1000, 1001])
def test_the_counts_need_no_wait_and_do_not_grow_with_the_square_of_the_classes(classes):
    logits, targets = guesses(500, classes)
    with Waits() as waits:
        pairs = classification.classification_pairs(logits, targets)
    assert waits.found == []
    assert sum(total.numel() for total, _ in pairs.values()) <= 3 * classes + 100**2 + 2
    matrix = confusion_matrix(targets, logits.argmax(1), labels=range(classes))
    np.testing.assert_array_equal(pairs["class_counts"][0], [matrix.diagonal(), matrix.sum(1), matrix.sum(0)])
    if classes <= 1000:
        side = min(classes, 100)
        np.testing.assert_array_equal(
            pairs["confusion"][0], matrix.reshape(side, -1, side, classes // side).sum((1, 3))
        )


@pytest.mark.parametrize("classes", [2, 4])
def test_auc_is_scikit_learns_with_ties(classes):
    logits, targets = guesses(300, classes)
    logits = logits[torch.arange(300) // 2 * 2] + torch.rand(
        150, classes, generator=torch.manual_seed(0)
    ).repeat_interleave(2, 0)
    totals = classification.classification_pairs(logits, targets) | classification.auc_rows(logits, targets)
    chances = logits.double().softmax(1)
    expected = roc_auc_score(targets, chances[:, 1] if classes == 2 else chances, multi_class="ovr")
    assert classification.classification_metrics(totals)["auc"] == pytest.approx(expected)


def test_one_class_alone_has_no_auc():
    logits, targets = torch.eye(2), torch.tensor([1, 1])
    totals = classification.classification_pairs(logits, targets) | classification.auc_rows(logits, targets)
    assert "auc" not in classification.classification_metrics(totals)


def test_predictions_of_many_classes_hold_one_batch_at_a_time():
    alive = []

    def batches():
        for row in range(5):
            assert sum(each() is not None for each in alive) <= 1
            batch = 50 * torch.eye(500)[[row, row + 100]]
            alive.append(weakref.ref(batch))
            yield batch

    columns = classification.probability_columns(batches(), [f"c{index}" for index in range(500)])
    assert list(columns) == ["prediction", "probability"]
    assert columns["prediction"][-2:] == ["c4", "c104"] and columns["probability"].base.size == 10
