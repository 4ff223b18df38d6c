"""The Quadratic Synchronization Rule (Gu et al., arXiv 2310.14423): local SGD whose rounds grow as the rate falls."""

import math
from dataclasses import dataclass

from strategies import local_sgd
from trueloop.messages import require
from trueloop.replicas.replica import Replica


@dataclass
class Options(local_sgd.Options):
    qsr_alpha: float | None = None  # alpha; default: such that rounds start to grow when the rate leaves its peak
    qsr_power: float = 2.0  # gamma


sync = local_sgd.sync


def start(replica: Replica) -> None:
    cfg = replica.cfg
    local_sgd.start(replica)
    require(0 < cfg.qsr_power < math.inf, "--qsr-power must be above 0")
    require(cfg.qsr_alpha is None or 0 < cfg.qsr_alpha < math.inf, "--qsr-alpha must be above 0")


def round_length(replica: Replica, start: int) -> int:
    """max(H, floor((alpha / rate) ^ gamma)) after the warm-up, cut to what is left of the run."""
    cfg, left = replica.cfg, replica.total_steps - start
    if start < max(cfg.warmup_steps, cfg.local_after):
        return min(local_sgd.round_length(replica, start), left)
    alpha = cfg.qsr_alpha or cfg.lr * cfg.sync_every ** (1 / cfg.qsr_power)
    try:
        return min(max(cfg.sync_every, math.floor((alpha / replica.rate(start)) ** cfg.qsr_power)), left)
    except (ZeroDivisionError, OverflowError):  # the rate has all but reached zero
        return left
