"""A check, before training, that run_batch's pairs are sums over rows. It runs a few rows, and leaves no trace."""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations

import numpy as np
import torch

from trueloop.config.invocation import refuse_if_new
from trueloop.forward.module import Forward
from trueloop.forward.snapshot import Snapshot
from trueloop.forward.totals import BY_ROW
from trueloop.forward.trials import Failed, Trial, Trials, quiet_modules
from trueloop.messages import log
from trueloop.processes import gather, here

GROUP_ROWS = 4  # of each of the four groups in the check for coupled rows
COPIES = 4  # of the rows in the check for means
MOST_DRAWS = 300
PATIENCE = 10  # seconds, after which the user is told why nothing trains yet
# Wald's sequential test. Copies leave a noisy sum flat in at most half of the draws, and a mean in 85% or more.
IF_FLAT, IF_NOT = math.log(0.85 / 0.5), math.log(0.15 / 0.5)
GUILTY, ACQUITTED = math.log(1e9), math.log(0.05)  # so a sum is taken for a mean less than once in 10**9 starts

CUT = "so the result depends on how the batch is cut"
MEAN = f"is a mean and not a sum, {CUT}; return (mean * count, count), and multiply a penalty by the count too"
COUNT = f"the loss's count does not grow with the rows, {CUT}; return the number of its terms with the sum"
PENALTY = (
    f"the loss has a term that belongs to no row, such as a penalty on the weights, {CUT}; multiply that term by the "
    "count, as in (losses.sum() + count * penalty, count)"
)
TOKENS = (
    f"the loss is a mean over other terms than its count counts, such as tokens and not rows, {CUT}; return "
    "(mean * terms, terms)"
)
COUPLED = (
    f"the loss does not add up over rows, {CUT}; return values for each row from run_batch, and compute the loss in "
    "batch_loss (see docs/recipes.md)"
)


def check(forward: Forward) -> None:
    """The code that comes with trueloop is known to pass."""
    if forward.cfg.invocation.is_all_shipped:
        return
    hook, sys.breakpointhook = sys.breakpointhook, lambda *_, **__: None  # it is for real batches
    # A counter may live in a class as in a global. FSDP puts a subclass in a module's place.
    classes = {kind for module in forward.model.modules() for kind in type(module).__mro__}
    notice = threading.Timer(PATIENCE, log.info, ["still checking, on up to some hundred rows, that the loss is a sum"])
    notice.start()
    try:
        with forward.leaving_no_trace(getattr(forward.task.run_batch, "__globals__", {}), *classes) as snapshot:
            fault = first_fault(forward, snapshot)
    finally:
        notice.cancel()
        sys.breakpointhook = hook
    if fault:
        refuse_if_new(forward.cfg, fault)


def is_cut(forward: Forward) -> bool:
    cutter = forward.batches.cutter
    return cutter.count_for(cutter.batch_size) > 1 or forward.batches.may_back_off


def first_fault(forward: Forward, snapshot: Snapshot) -> str | None:
    """In evaluation mode, and then as training sees the loss, but for BatchNorm and dropout."""
    training = {module for module in forward.model.modules() if module.training} - quiet_modules(forward)
    size = min(gather(len(forward.batches.splits["train"])))
    for modules in (None, training, {forward.model}):
        examination = Examination(Trials(forward, snapshot, modules), size)
        if fault := examination.fault():
            return fault
        if modules is training and (failure := examination.failure):
            log.info(f"the loss is not wholly checked for sums, since run_batch fails on a few rows: {failure}")
        if modules is training and not examination.is_noisy:  # or the last view would show terms that noise hid
            break
    return None


class Examination:
    def __init__(self, trials: Trials, size: int) -> None:
        self.trials, self.size = trials, size
        forward = self.forward = trials.forward
        self.failure = ""
        self.is_noisy = False
        tf32 = here.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        narrow = forward.autocast_type or tf32 or any(each.element_size() < 4 for each in forward.model.parameters())
        self.rounding = 1e-2 if narrow else 4e-6

    def fault(self) -> str | None:
        """With a few rows or, if run_batch cannot take those, with as many as a micro-batch has."""
        rows = self.forward.batches.cutter.rows
        fault = self.attempt(self.fault_in_copies, [2, rows])
        no_statistics = any(getattr(layer, "running_mean", 0) is None for layer in self.forward.batch_norms.layers)
        if fault or not is_cut(self.forward) or self.forward.coupled or no_statistics:
            return fault
        half = max(rows // 2, 1)
        return self.attempt(self.fault_in_groups, [min(GROUP_ROWS, half), half])

    def attempt(self, look: Callable[[int], str | None], sizes: list[int]) -> str | None:
        for rows in dict.fromkeys(sizes):
            try:
                return look(rows)
            except Failed as error:
                failure = str(error)
        self.failure = failure
        return None

    def rows(self, count: int, seed: int) -> list[int]:
        return np.random.default_rng(seed).choice(self.size, count, replace=count > self.size).tolist()

    def blur(self, trials: list[Trial], name: str = "loss") -> float:
        """What rounding may add to a sum, whose terms may also cancel."""
        return self.rounding * sum(max(abs(amount), abs(count)) for amount, count in (t.pairs[name] for t in trials))

    def fault_in_copies(self, rows: int) -> str | None:
        """Some rows, and the same rows two and four times."""
        drawn: list[list[Trial]] = []

        def draws() -> Iterator[list[Trial]]:
            for index in range(MOST_DRAWS):
                if index == len(drawn):
                    choices = [list(range(rows)) * copies for copies in (1, 2, COPIES)]
                    drawn.append(self.trials.run(self.rows(rows, index), choices, seed=3 * index + 1))
                yield drawn[index]

        few, _, many = next(draws())
        self.is_noisy = few.is_noisy or many.is_noisy
        for name, (amount, count) in few.pairs.items():
            if np.shape(amount)[:1] == (rows,) and np.shape(many.pairs.get(name, (0,))[0])[:1] == (COPIES * rows,):
                return f"{name!r} has a value for each row but is a pair, and its sums differ in shape; {BY_ROW}"
            if not (np.ndim(amount) or np.ndim(count)) and self.is_proven(partial(self.is_mean, name), draws()):
                return f"run_batch's {name} {MEAN}"
        if "loss" not in few.pairs or not is_cut(self.forward):
            return None
        if self.is_proven(has_flat_count, draws()):
            return COUNT
        return PENALTY if not self.is_noisy and self.is_proven(partial(self.has_penalty, drawn[0]), draws()) else None

    def is_proven(self, shows: Callable[[list[Trial]], bool], draws: Iterator[list[Trial]]) -> bool:
        """Without noise, three draws must all show it."""
        evidence = 0.0
        for number, draw in enumerate(draws, 1):
            evidence += IF_FLAT if shows(draw) else IF_NOT
            if not self.is_noisy and (number == 3 or evidence < number * IF_FLAT - 1):
                return evidence > number * IF_FLAT - 1
            if not ACQUITTED < evidence < GUILTY:
                break
        return evidence >= GUILTY

    def is_mean(self, name: str, draw: list[Trial]) -> bool:
        if not all(name in trial.pairs for trial in draw):
            return False
        (few, few_count), _, (many, many_count) = (trial.pairs[name] for trial in draw)
        if name != "loss":
            return many_count > few_count and few != 0 and abs(many - few) < 1e-5 * abs(few)
        is_more_than_rounding = abs(few) > 4e-6 * abs(few_count)
        return is_more_than_rounding and abs(many) < 1.5 * abs(few) and (self.is_noisy or self.offset(draw) is None)

    def offset(self, draw: list[Trial]) -> float | None:
        """What the loss would be without rows, if it rises in a straight line with them."""
        once, twice, four_times = (trial.loss for trial in draw)
        rise, blur = twice - once, self.blur(draw)
        return once - rise if abs(four_times - twice - 2 * rise) <= 2 * blur < abs(four_times - once) else None

    def has_penalty(self, first: list[Trial], draw: list[Trial]) -> bool:
        """The same one, whichever the rows."""
        expected, found = self.offset(first), self.offset(draw)
        if expected is None or found is None:
            return False
        return abs(found) > self.blur(draw) and abs(found - expected) < 0.1 * abs(expected)

    def fault_in_groups(self, group: int) -> str | None:
        """For four groups of rows, a sum has L(A,B) + L(C,D) = L(A,D) + L(C,B)."""
        if self.size < 4:
            return None
        rows = self.rows(4 * group, 0)
        groups = a, b, c, d = np.arange(len(rows)).reshape(4, -1).tolist()
        trials = ab, cd, ad, cb = self.trials.run(rows, [a + b, c + d, a + d, c + b])
        is_off = abs(ab.loss + cd.loss - ad.loss - cb.loss) > self.blur(trials)
        if not is_off or len({trial.conditions for trial in trials}) > 1:
            return None
        if abs(self.trials.run(rows, [a + b])[0].loss - ab.loss) > self.blur(trials) / 4:  # noise that we cannot seed
            return None
        # A model that mixes its rows in training only, or through its statistics, follows the micro-batches as
        # BatchNorm does.
        may_mix = self.trials.training is not None or ab.moved_state
        if may_mix and not math.isclose(ab.first_half, ad.first_half, rel_tol=self.rounding):
            return None
        return TOKENS if self.is_mean_of_other_terms(rows, groups) else COUPLED

    def is_mean_of_other_terms(self, rows: list[int], groups: list[list[int]]) -> bool:
        """Then two groups' losses mix in an uneven ratio that the rows alone decide, and not the weights."""

        def ratio(one: list[int], other: list[int], shaken: bool) -> float:
            trials = self.trials.run(rows, [one + one, one + other, other + other], shaken=shaken)
            first, both, second = (trial.loss for trial in trials)
            return (both - second) / (first - second) if first != second else math.nan

        def doubles(group: list[int]) -> bool:
            once, twice = trials = self.trials.run(rows, [group, group + group])
            return abs(2 * once.loss - twice.loss) < self.blur(trials)

        for one, other in combinations(groups, 2):
            if abs((before := ratio(one, other, False)) - 0.5) > 1e-2:
                # Of both, since a group without terms doubles whatever the loss is.
                is_mean = 0 <= before <= 1 and doubles(one) and doubles(other)
                return is_mean and abs(ratio(one, other, True) - before) < 100 * self.rounding
        return False


def has_flat_count(draw: list[Trial]) -> bool:
    few, _, many = (trial.pairs["loss"][1] for trial in draw)
    return few == many != 0
