"""The updates' totals under --strategy, how far the replicas have drifted apart, and what their optimizers hold."""

from typing import Any

import torch
from torch import Tensor

from trueloop.forward.meter import COUNTERS, Meter
from trueloop.forward.totals import Pairs, Totals, add_up, means
from trueloop.processes import gather, here
from trueloop.replicas.replica import Replica, sum_over_all
from trueloop.replicas.rounds import Rounds


class ReplicaMeter(Meter):
    """They are pooled only where the processes wait for each other anyway."""

    SAVED = (*Meter.SAVED, "first_loss")

    def __init__(self, rounds: Rounds) -> None:
        super().__init__(rounds.replica.cfg.out)
        self.rounds = rounds
        self.unreported: Pairs = {}  # this process's totals since they last met
        self.first_loss: Pairs = {}  # of this round's first update
        self.round_begins = -1  # at this place among the unread updates

    def add(self, step: int, totals: Totals, applied: Tensor, scalars: dict[str, Any]) -> dict[str, float]:
        rounds, replica = self.rounds, self.rounds.replica
        cfg = replica.cfg
        if rounds.round_start == step - 1:
            self.round_begins = len(self.unread)
        super().add(step, totals, applied, scalars)
        is_last = step == replica.total_steps
        probing = bool(cfg.eval_every and (is_last or step % cfg.eval_every == 0))
        # Rounds of one update would write rows at every step, so they keep to --log-every.
        worth_a_row = is_last or step - rounds.round_start > 1 or step % (cfg.log_every or 1) == 0
        self.met = probing or (not rounds.round_length and worth_a_row)
        return self.meet(probing) if self.met else {}

    def read(self) -> None:
        for place, update in enumerate(self.take()):
            outcome = self.outcome((update,))
            self.unreported = add_up(self.unreported, outcome)
            if place == self.round_begins:
                self.first_loss = {"train/round_first_loss": outcome.get("loss", (0, 0))}
        self.round_begins = -1

    def meet(self, probing: bool) -> dict[str, float]:
        self.read()
        rounds = self.rounds
        replica, synced = rounds.replica, not rounds.round_length
        own = moment_norms(replica) | (self.first_loss if synced else {})
        totals, measured = zip(*gather((self.unreported, own)), strict=True)
        self.count(add_up(*totals))
        self.unreported = {}
        values = {"comm/bytes": replica.bytes_sent, "comm/syncs": rounds.syncs} | means(add_up(*measured))
        if synced:
            values["comm/round_length"] = replica.step - rounds.round_start
        if probing and here.hosts:
            values["replicas/correlation"] = correlation(replica)
        return values

    def counts(self) -> dict[str, Any]:
        """With what is not yet reported, which stays so: a stop leaves no trace in the history."""
        self.read()
        totals = add_up(self.so_far, *gather(self.unreported))
        return {name[1:]: totals.get(name, (0, 0))[0] for name in COUNTERS}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"unreported": gather(self.unreported)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.unreported = add_up(*saved["unreported"][here.rank :: here.processes])  # on any number of processes


def correlation(replica: Replica) -> float:
    """The mean Pearson correlation over all pairs of replicas, from one all-reduce.

    With each z centred and of unit length, |sum of z|^2 is N plus the correlations of all ordered pairs.
    """
    z, n = replica.weights(), replica.processes
    z -= z.mean()
    z /= torch.linalg.vector_norm(z, dtype=torch.float64)
    return (float(torch.linalg.vector_norm(sum_over_all(z), dtype=torch.float64)) ** 2 - n) / (n * (n - 1))


def moment_norms(replica: Replica) -> dict[str, tuple]:
    """The L1 and L2 norms of Adam's two moments, as pairs that average over the replicas."""
    norms = {}
    for slot in ("exp_avg", "exp_avg_sq"):
        states = [replica.optimizer.state.get(parameter, {}) for parameter in replica.parameters]
        moments = [state[slot].float() for state in states if slot in state]
        for order in (1, 2) if moments else ():
            norms[f"adam/{slot}_l{order}"] = float(torch.stack(torch._foreach_norm(moments, order)).norm(order)), 1
    return norms
