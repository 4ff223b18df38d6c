"""`Mixture`: its shares, its sources' epochs, and the promises."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from loading_helpers import loaded, on_layout, resumed, taken, values
from torch.utils.data import DataLoader

from trueloop import Mixture
from trueloop.loading.splits import fingerprint_rows
from trueloop.text.windows import Windows

SOURCES = {"a": range(7), "b": range(100, 111), "c": range(200, 202)}


def mixed(weights, flags="--batch-size 8", **options):
    return loaded(Mixture(SOURCES, weights), flags, **options)


def changing(step):
    return {"a": 1 + step, "b": 3, "c": step % 3 * np.random.rand()}


def counts(batch):
    return [sum(row // 100 == source for row in batch) for source in range(3)]


@given(st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(any), st.integers(1, 20))
def test_the_rows_so_far_keep_within_one_of_the_shares(weights, size):
    due = size * np.array(weights) / sum(weights)
    found = np.array(
        list(map(counts, values(mixed(dict(zip("abc", weights, strict=True)), f"--batch-size {size}"), 12)))
    )
    assert (found.sum(1) == size).all() and (abs(found - due) < 1).all()
    assert (abs(found.cumsum(0) - due * np.arange(1, 13)[:, None]) < 1).all()


def test_shares_that_divide_the_batch_are_exact_whatever_was_carried():
    batches = mixed(
        lambda step: {"a": 1, "b": 1, "c": 1} if step < 1 else {"a": 0.3, "b": 0.7, "c": 0}, "--batch-size 10"
    )
    assert list(map(counts, values(batches, 4)))[1:] == [[3, 7, 0]] * 3


def test_each_source_goes_through_shuffled_epochs_of_its_own():
    batches = mixed({"a": 1, "b": 1, "c": 0}, "--batch-size 2")
    rows = [min(batch) for batch in values(batches, 21)]
    epochs = [rows[start : start + 7] for start in (0, 7, 14)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs) and len(set(map(tuple, epochs))) == 3
    rows_so_far = {"rows/a": 21, "rows/b": 21, "rows/c": 0}
    assert batches.counters() == rows_so_far | {"epochs/a": 3, "epochs/b": 21 / 11, "epochs/c": 0}
    assert Counter(*values(mixed({"a": 0, "b": 0, "c": 1}), 1)) == {200: 4, 201: 4}
    assert loaded(range(5)).counters() == {}


def test_no_layout_worker_or_resume_changes_the_rows():
    expected = values(mixed(changing), 9)
    assert on_layout(3, lambda: mixed(changing), 9) == expected
    assert values(mixed(changing, "--batch-size 8 --workers 2"), 9) == expected
    assert resumed(lambda: mixed(changing), 4, 9) == expected
    assert values(mixed(changing, "--batch-size 8 --seed 5"), 9) != expected


def test_a_resume_replays_nothing_and_goes_on_under_other_weights():
    first = mixed({"a": 1, "b": 1, "c": 0}, "--batch-size 3")
    before = [row for batch in values(first, 2) for row in batch if row < 100]
    asked = []
    second = mixed(lambda step: asked.append(step) or {"a": 1, "b": 0, "c": 0}, "--batch-size 4")
    asked.clear()
    second.load_state_dict(first.state_dict())
    assert sorted(before + values(second, 1)[0]) == list(range(7))
    assert set(asked) == {2}


@pytest.mark.parametrize("workers", [0, 1])
def test_weights_that_the_loop_changes_hold_at_once(workers):
    weights = {"a": 1, "b": 0, "c": 0}
    batches = mixed(weights, f"--batch-size 4 --workers {workers}")
    batches.take(4)
    weights.update(a=0, b=1)
    assert list(map(counts, values(batches, 2))) == [[0, 4, 0]] * 2


def test_workers_do_not_fail_on_weights_past_the_end():
    schedule = [{"a": 1, "b": 1, "c": 0}] * 3
    assert len(values(mixed(schedule.__getitem__, "--batch-size 4 --workers 2"), 3)) == 3


def test_an_epoch_is_as_many_rows_as_all_sources_have():
    batches = mixed(changing, "--batch-size 8 --epochs 2")
    assert [len(batch) for batch in values(batches, batches.total_steps)] == [8] * 6 and batches.epoch == 2


def test_rows_are_numbered_over_the_sources_laid_end_to_end():
    rows = [row for source in SOURCES.values() for row in source]
    batches = mixed(changing, skip_rows=[7, 18])
    for [each] in taken(batches, 9):
        assert [rows[number] for number in each.numbers] == each.data.tolist() and not {7, 18} & set(each.numbers)
    assert batches.fetch_numbered([19, 0, 7]).tolist() == [201, 0, 100]


def test_sources_may_make_their_own_batches_and_change_with_their_epochs():
    sources = {"a": Windows(np.arange(17), 4, shift=True), "b": Windows(np.arange(100, 117), 4)}
    starts = []
    for [each] in taken(loaded(Mixture(sources, {"a": 1, "b": 1}), "--batch-size 8"), 6):
        inputs, _ = each.data
        assert (inputs[:, 0] >= 100).tolist() == [number >= 4 for number in each.numbers]
        starts.append(int(inputs[:, 0].min()))
    assert starts == [sources["a"].for_epoch(*place).offset for place in places_of(sources)] and len(set(starts)) > 1


def places_of(sources):
    seed = loaded(Mixture(sources, {"a": 1, "b": 1})).source.shuffled["a"].seed
    return [(seed, epoch) for epoch in range(6)]


def test_it_is_known_by_each_source_and_not_by_its_weights():
    cfg = mixed(changing).cfg
    known = fingerprint_rows(None, cfg, Mixture(SOURCES, changing))
    assert known == fingerprint_rows(None, cfg, Mixture(SOURCES, {"a": 1, "b": 0, "c": 0}))
    assert known != fingerprint_rows(None, cfg, Mixture(SOURCES | {"b": range(101, 112)}, changing))


@pytest.mark.parametrize("bad", [-1, float("nan"), float("inf"), "1", None, 0])
def test_bad_weights_are_refused(bad):
    with pytest.raises(ValueError, match="finite numbers from 0"):
        mixed({"a": 0, "b": bad, "c": 0})
    with pytest.raises(ValueError, match="after 2 updates"):
        values(mixed(lambda step: {"a": 0, "b": bad if step == 2 else 1, "c": 0}), 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mixed({"a": 1, "b": 1, "c": 1, "d": 1}), "'d'.*no other name"),
        (lambda: mixed({"a": 1}), "for each of"),
        (lambda: mixed([1, 1, 1]), "for each of"),
        (lambda: mixed(changing, "--shards skewed"), "--shards"),
        (lambda: mixed(changing, "--train-rows 3"), "--train-rows"),
        (lambda: Mixture([range(3)], {}), "map names"),
        (lambda: Mixture({"a": []}, {"a": 1}), "source a"),
        (lambda: Mixture({"a": DataLoader(range(3))}, {"a": 1}), "source a"),
        (lambda: Mixture({"a": Mixture(SOURCES, changing)}, {"a": 1}), "source a"),
        (lambda: loaded(range(3), val=Mixture(SOURCES, changing)), "val is a Mixture"),
        (lambda: loaded(DataLoader(Mixture(SOURCES, changing))), "pass over"),
        (
            lambda: values(loaded(Mixture({"a": Windows(np.arange(9), 4), "b": range(3)}, {"a": 1, "b": 1})), 1),
            "joined",
        ),
    ],
)
def test_what_cannot_be_mixed_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("is_mixed", [True, False])
@pytest.mark.parametrize("rows", [3, 5])
def test_a_split_whose_epochs_have_another_length_is_refused(rows, is_mixed):
    class Changing(list):
        def for_epoch(self, seed, epoch):
            return list(range(rows))

    mixture = Mixture({"a": Changing(range(4)), "b": list(range(100, 104))}, {"a": 1, "b": 1})
    with pytest.raises(ValueError, match=f"for_epoch gave {rows} rows for a split of 4"):
        loaded(mixture if is_mixed else Changing(range(4)), "--batch-size 8").take(8)
