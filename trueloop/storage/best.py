"""best/ and final/: which weights go there, and the score that the next ones must beat."""

import math
from pathlib import Path
from typing import Any

from trueloop.base import checksums, run_files
from trueloop.config import direction
from trueloop.forward.module import Forward
from trueloop.forward.unlisted import UNLISTED
from trueloop.messages import warn
from trueloop.processes import gather, here
from trueloop.storage import weights


class Best:
    def __init__(self, out: Path, forward: Forward, frozen: str | None) -> None:
        self.out, self.forward, self.cfg = out, forward, forward.cfg
        self.frozen = frozen  # the checksum of the weights that are not saved
        self.score = math.inf  # with the sign that makes lower better
        self.probe_rows = self.cfg.probe_rows  # on which that score was taken

    def keep(self, weight_sets: dict[str, Any], score: float, step: int) -> None:
        """Unless best/ holds better weights from beyond the checkpoint, as it may after a kill."""
        self.score, self.probe_rows = score, self.cfg.probe_rows
        if gather(here.rank == 0 and score <= weights.best_probe(self.out).get("score", score))[0]:
            self.write("best", weight_sets)
            if here.rank == 0:
                weights.write_fact(self.out / "best" / "probe.json", {"step": step, "score": score})

    def keep_final(self, weight_sets: dict[str, Any]) -> dict[str, Any]:
        """Without probes that chose other weights, best/ gets them too. Returns those in best/."""
        self.write("final", weight_sets)
        self.forget_if_damaged()
        if not self.cfg.eval_every or self.score == math.inf or not self.has_weights():
            self.forget()
            self.write("best", weight_sets)
        gather()
        return self.read()

    def read(self) -> dict[str, Any]:
        return {UNLISTED: {}} | weights.read(self.out / "best" / "model.safetensors")

    def step(self, otherwise: int) -> int:
        return gather(here.rank == 0 and weights.best_probe(self.out))[0].get("step", otherwise)

    def write(self, name: str, weight_sets: dict[str, Any]) -> None:
        """The best model is the monitored one, so it may be the EMA."""
        monitored, state = self.cfg.monitor.split("/")[0], self.forward.state
        chosen = weight_sets[monitored if name == "best" and monitored in weight_sets else "val"]
        unlisted = {UNLISTED: changed} if (changed := state.unlisted.changed()) else {}
        for stem, own in {"model": chosen or state.to_save(), "ema": weight_sets.get("val_ema")}.items():
            if own:
                saved = {key: value for key, value in state.without_unsaved(own).items() if key != UNLISTED}
                weights.write(self.out / name, stem, saved | unlisted)
        if here.rank == 0:
            weights.write_fact(self.out / name / "meta.json", self.forward.batches.meta)
            if self.frozen:
                weights.write_fact(self.out / name / "frozen.json", self.frozen)

    def forget_if_damaged(self) -> None:
        if fault := gather(here.rank == 0 and checksums.damage(self.out / "best"))[0]:
            warn(f"{self.out / 'best'} is damaged, so later weights take its place ({fault})")
            self.forget()

    def has_weights(self) -> bool:
        return gather(here.rank == 0 and (self.out / "best" / "model.safetensors").is_file())[0]

    def mend(self) -> None:
        """What was lost of the small files beside whole weights. The history tells which probe chose them."""
        if not self.has_weights() and not self.cfg.patience:  # under which the score to beat shapes the run
            self.score = math.inf
        if here.rank > 0 or self.score == math.inf:
            return
        weights.seal_anew(self.out / "best")
        if (self.out / "best/model.safetensors").is_file() and not weights.best_probe(self.out):
            sign = -1 if direction.of(self.cfg) == "max" else 1
            curve = run_files.read_history(self.out).get(self.cfg.monitor, {})
            scores = [(sign * value, step) for step, value in curve.items() if math.isfinite(value)]
            if scores:
                score, step = min(scores)
                weights.write_fact(self.out / "best" / "probe.json", {"step": step, "score": score})

    def forget(self) -> None:
        self.score = math.inf
        for name in (checksums.NAME, "probe.json") if here.rank == 0 else ():
            run_files.remove(self.out, self.out / "best" / name)

    def score_again(self) -> None:
        """After a change of --probe-rows, so that later probes are compared with it on the same rows."""
        cfg, forward = self.cfg, self.forward
        prefixes = {"val", cfg.monitor.split("/")[0]} - set(forward.batches.held_out_names[1:])  # such as val_ema
        weight_sets = dict.fromkeys(sorted(prefixes), self.read())
        scores, _ = cfg.invocation.probe(forward.task, forward, forward.batches, weight_sets, cfg.probe_rows)
        self.score, self.probe_rows = direction.monitored_score(cfg, scores), cfg.probe_rows
        if here.rank == 0:
            weights.write_fact(self.out / "best" / "probe.json", weights.best_probe(self.out) | {"score": self.score})
