"""What train.py talks to under --strategy: it runs an algorithm's rounds, and pools the logs when they end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trueloop.messages import require
from trueloop.processes import gather
from trueloop.replicas import averaging, checkpoints, measurements
from trueloop.replicas.agreement import WISHES, Agreement
from trueloop.replicas.replica import Replica
from trueloop.state import Run, Totals
from trueloop.totals import add_up, means

DEFAULTS = {"bn_batches": 20}


@dataclass
class Ledger:
    """Where this replica stands in its rounds."""

    round_start: int = 0
    round_length: int = 0  # 0 between rounds
    syncs: int = 0
    first_loss: Totals = field(default_factory=dict)  # of this round's first update
    unreported: Totals = field(default_factory=dict)  # this process's totals since the processes last met
    moved_buffers: set[int] = field(default_factory=set)  # see averaging.Buffers


class Replicas:
    def __init__(self, run: Run) -> None:
        self.run, self.algorithm = run, run.files["strategy"]
        talks = hasattr(self.algorithm, "sync") or hasattr(self.algorithm, "after_update")
        require(talks, f"--strategy {run.cfg.strategy} has no function sync or after_update; add one")
        require(getattr(run.cfg, "sync_every", 1) > 0, "--sync-every must be above 0")
        averaging.start_equal(run)
        self.replica, self.ledger, self.buffers = Replica(run), Ledger(), averaging.Buffers(run)
        self.synced = False  # whether a round ended with the last update
        self.met = False  # whether the processes pooled their totals after it
        self.requests = False, False  # to stop, and to save
        self.call("start")
        self.agreement = Agreement(run) if run.group else None

    def call(self, name: str) -> None:
        if hasattr(self.algorithm, name):
            getattr(self.algorithm, name)(self.replica)

    def after_update(self) -> None:
        """Communicate as the algorithm says."""
        run, ledger, step = self.run, self.ledger, self.run.progress.step
        [totals] = run.meter.take()
        self.agree_on_requests()
        ledger.unreported = add_up(ledger.unreported, totals)
        if not ledger.round_length:
            self.begin_round(step - 1, totals)
        self.call("after_update")
        self.synced = step in (ledger.round_start + ledger.round_length, run.total_steps)
        if self.synced:
            self.end_round()

    def agree_on_requests(self) -> None:
        asking = self.run.stop_requests
        own = {
            name for name, asked in zip(WISHES, (asking.wants_to_stop(), asking.wants_to_save()), strict=True) if asked
        }
        due = self.agreement.due_at(self.run.progress.step, own) if self.agreement else own
        self.requests = "_stop" in due, "_save" in due

    def begin_round(self, start: int, totals: Totals) -> None:
        length = getattr(self.run.cfg, "sync_every", 1)
        if hasattr(self.algorithm, "round_length"):
            length = self.algorithm.round_length(self.replica, start)
        require(length >= 1 and length % 1 == 0, f"round_length must return a whole number above 0, not {length}")
        self.ledger.round_start, self.ledger.round_length = start, int(length)
        self.ledger.first_loss = {"train/round_first_loss": totals.get("loss", (0, 0))}

    def end_round(self) -> None:
        self.call("sync")
        self.buffers.average_if_replicas_agree(self.replica, self.ledger.moved_buffers)
        self.ledger.syncs, self.ledger.round_length = self.ledger.syncs + 1, 0

    def report(self) -> dict[str, float]:
        """Pool the totals where the processes wait for each other anyway: at syncs, probes and stops."""
        run, cfg, step = self.run, self.run.cfg, self.run.progress.step
        # Rounds of one update would write rows at every step, so they keep to --log-every.
        long_round = step - self.ledger.round_start > 1
        logging = self.synced and (step == run.total_steps or long_round or step % (cfg.log_every or 1) == 0)
        self.met = logging or run.probe_is_due()
        if self.met:
            return self.measure(self.synced, run.probe_is_due())
        if run.stop_requests.stop or step == cfg.stop_at:
            run.meter.count(self.release_counts())
        return {}

    def measure(self, synced: bool, probing: bool) -> dict[str, float]:
        run, ledger = self.run, self.ledger
        own = measurements.moment_norms(run) | (ledger.first_loss if synced else {})
        totals, measured = zip(*gather(run, (ledger.unreported, own)), strict=True)
        ledger.unreported = {}
        values = {"comm/bytes": self.replica.bytes_sent, "comm/syncs": ledger.syncs} | means(add_up(*measured))
        if synced:
            values["comm/round_length"] = run.progress.step - ledger.round_start
        if probing and run.group:
            values["replicas/correlation"] = measurements.correlation(self.replica)
        run.meter.count(add_up(*totals))
        return values

    def release_counts(self) -> Totals:
        """What the summary of a stopped run needs. The rest waits, so that a stop leaves no trace in the history."""
        progress, unreported = self.run.progress, self.ledger.unreported
        progress.so_far = add_up({"_rows": (0, 0)}, progress.so_far)  # its order is that of the history's rows
        return add_up(*gather(self.run, {name: unreported.pop(name) for name in ("_count", "_skipped")}))

    def weight_sets(self) -> dict[str, Any]:
        return averaging.weight_sets(self.replica)

    def with_own_state(self, training_state: dict[str, Any]) -> dict[str, Any]:
        self.ledger.moved_buffers |= self.buffers.moved()
        return checkpoints.state_of(self.replica, vars(self.ledger), training_state)

    def load_checkpoint(self, folder: Path, load_checkpoint: Callable[..., None]) -> None:
        self.ledger = Ledger(**checkpoints.load(self.replica, folder, load_checkpoint))
        self.buffers.remember()
