"""What a run reports at its start and at its end."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from trueloop.base.clock import device_name
from trueloop.config import direction
from trueloop.forward.module import Forward
from trueloop.forward.spikes import how_to_look
from trueloop.messages import log, printable, warn, warnings
from trueloop.processes import here
from trueloop.settings import Settings
from trueloop.storage import weights
from trueloop.storage.history import format_scores


def introduce(forward: Forward) -> None:
    cfg, cutter = forward.cfg, forward.batches.cutter
    count = sum(weight.numel() for weight in forward.model.parameters())
    line = f"training on {here.processes} x {here.device.type} ({device_name()}) into {cfg.out}: {count:,} weights, "
    line += f"{forward.batches.total_steps:,} updates of {'up to ' * cutter.sizes_vary}{cutter.batch_size:,} rows"
    if forward.batch_norms.layers:
        line += f", with BatchNorm over micro-batches of {cutter.rows:,} (--micro-batch-size)"
    elif cutter.rows < cfg.batch_size:
        line += f" in micro-batches of {cutter.rows:,}"
    if (mode := direction.of(cfg)) and direction.is_monitored(cfg, forward.batches.held_out_names):
        word = "lowest" if mode == "min" else "highest"
        line += f"; best/ keeps the {word} {cfg.monitor} (--monitor, --monitor-mode)"
    log.info(line)


def reviewed(forward: Forward, scores: dict[str, float], totals: dict[str, Any]) -> dict[str, float]:
    """The scores of whole splits, with their counts, once the task has seen them."""
    scores = scores | {f"{name}/count": np.asarray(sums["loss"][1]).item() for name, sums in totals.items()}
    for loss in (f"{name}/loss" for name in totals):
        if not math.isfinite(scores.get(loss, 0)):
            warn(f"{loss} is not finite; check the data")
    if hasattr(forward.task, "review"):
        forward.task.review(scores, forward.cfg, forward.batches.meta)
    return scores


def doubt(summary: dict[str, Any], forward: Forward, first_skipped: int | None) -> None:
    if summary["best_step"] == 0:
        monitor = forward.cfg.monitor
        if forward.cfg.init_from:
            warn(f"no probe beat the {monitor} of --init-from, so best/ holds those weights; check --lr and the loss")
        else:
            warn(f"no probe beat the untrained {monitor}, so best/ holds the first weights; check the data and --lr")
    expected = 20 + summary["step"] / 100 if forward.scaler else 0  # fp16's scale is found by overflows
    if summary["train/skipped"] > expected:
        advice = "check the data, or lower --lr"
        if first_skipped:
            advice += f". The first was update {first_skipped}; {how_to_look(str(forward.cfg.out), first_skipped)}"
        warn(f"{summary['train/skipped']} updates were not finite, and were skipped; {advice}")


def announce(summary: dict[str, Any], out: Path, cfg: Settings) -> dict[str, Any]:
    log.info(f"{summary['status']} at step {summary['step']}  {format_scores(summary)}".rstrip())
    if summary["status"] == "stopped":
        log.info(f"the same command{', without --restart,' * cfg.invocation.common.restart} continues it")
    else:
        best = summary.get("best_step", weights.best_probe(out).get("step", summary["step"]))
        log.info(f"the best weights are those of step {best}; the files are in {out}")
    for line in dict.fromkeys([*summary.get("warnings", []), *warnings.lines]):
        log.info(f"warning: {printable(line)}")
    return summary
