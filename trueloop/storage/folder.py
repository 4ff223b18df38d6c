"""The run on disk: its lock, what it is known by, its checkpoints, its weights, its summary, and requests to stop."""

import json
import math
import time
from pathlib import Path
from typing import Any

from trueloop.base import run_files, secrets, small_files
from trueloop.base.clock import clock
from trueloop.base.files import write_json
from trueloop.base.profiling import Tracer
from trueloop.config import code_record, direction
from trueloop.config.invocation import out_of
from trueloop.config.reads import reads
from trueloop.forward import additivity, agreement, first_weights
from trueloop.forward.module import Forward
from trueloop.messages import log, require, warn, warnings
from trueloop.processes import gather, here
from trueloop.settings import Settings
from trueloop.storage import branching, identity, init_from, results, resuming, same_model, saved_model, upgrade
from trueloop.storage.best import Best
from trueloop.storage.claim import claim, copy_aside
from trueloop.storage.entries import OF_THE_FOLDER, OF_THE_MODEL, own_entries
from trueloop.storage.history import History
from trueloop.storage.inputs import Inputs
from trueloop.storage.saver import Saver
from trueloop.storage.stopping import Requests


class RunFolder:
    """Locks --out. Apart from `History`, nothing else writes there.

    The loop's calls hand it the model, the state and the history, as each comes to be. It gives each to the part that
    uses it: `identity`, `resuming` and `Saver`, `Best`, and `Requests`.
    """

    def __init__(self, cfg: Settings) -> None:
        self.cfg, self.out = cfg, out_of(cfg)
        self.saved_step: int | None = None
        claim(self.out, cfg.invocation.common.restart)
        goes_on = here.rank == 0 and run_files.holds_work(self.out)
        self.earlier = gather(run_files.read_config(self.out) if goes_on else {})[0]

    @property
    def best_score(self) -> float:
        return self.best.score

    def first_weights(self, forward: Forward) -> dict[str, Any]:
        """--init-from's, as the file names them. A resume needs none, unless it or the task keeps some of them."""
        stands_alone = run_files.checkpoints(self.out) or identity.final_summary(self.out)
        keeps_some = forward.state.unsaved or hasattr(forward.task, first_weights.HOOK)
        if not self.cfg.init_from or (stands_alone and not keeps_some):
            return {}
        return init_from.weights_for(forward.model, Path(self.cfg.init_from))

    def earlier_result(self, forward: Forward) -> dict[str, Any] | None:
        """Refuses a folder of other settings, data or code. Returns the summary if this very run is already over."""
        self.forward = forward
        self.config = identity.describe(forward)  # it fetches rows, which shows where the task reads them
        self.inputs = Inputs(self.cfg, self.earlier)
        self.config |= gather(self.inputs.record())[0]
        self.best = Best(self.out, forward, self.config["frozen"])
        if not self.earlier:
            same_model.check(forward)
        elif branching.is_waiting(self.earlier):
            self.config["origin"] = branching.origin_of(self.earlier, self.config, forward)
        elif summary := identity.compare(self.earlier, self.config, self.cfg):
            log.info("this run is already over; --restart or a new --out trains it again")
            return results.announce(summary, self.out, self.cfg)
        elif "origin" in self.earlier:
            self.config["origin"] = self.earlier["origin"]
        identity.keep_pieces(self.earlier, forward)
        return None

    def read_checkpoint(self, like: dict[str, Any]) -> dict[str, Any]:
        """A state_dict for each name, from the newest checkpoint that is whole. Empty for a new run."""
        self.progress, model = like.get("progress"), self.forward.state
        model.unlisted.begin()
        own = self.own_state()
        folder, saved = resuming.newest_whole(like | own, self.cfg)
        if not folder:
            return {}
        self.saved_step = run_files.step_of(folder)
        identity.require_extendable(self.out, self.saved_step)
        log.info(f"resuming from {folder}")
        for name in own.keys() & saved.keys():
            own[name].load_state_dict(saved.pop(name))
        for name in like.keys() - saved.keys():
            warn(f"{folder} holds no {name!r}, which starts anew")
        if "model" in saved:
            saved["model"] = model.with_unsaved(saved["model"])
        if origin := self.origin_here():
            return branching.adapted(saved, origin)
        return upgrade.without_verdicts(saved) if upgrade.followed_the_wrong_way(self.earlier, self.cfg) else saved

    def origin_here(self) -> dict[str, Any] | None:
        """That of a branch which still stands at its parent's checkpoint."""
        origin = self.config.get("origin")
        return origin if origin and origin["step"] == self.saved_step else None

    def own_state(self) -> dict[str, Any]:
        """What a checkpoint holds beside the script's `state`."""
        return {OF_THE_FOLDER: self, OF_THE_MODEL: self.forward.state.unlisted}

    def start(self, history: History) -> None:
        """Once the run stands at its checkpoint. From here on, a signal asks for a stop."""
        cfg, self.history = self.cfg, history
        self.check_task()
        if here.rank == 0 and identity.final_summary(self.out):
            copy_aside(self.out)
        self.check_best()
        if here.rank == 0:
            self.write_config()
            run_files.remove(self.out, self.out / "summary.json")
            self.write_sources()
        history.open(self.progress)
        branched_at = self.config.get("origin", {}).get("step", -1)
        self.saver = Saver(cfg, history.file, kept={*(cfg.keep_steps or []), branched_at})
        self.requests = Requests(cfg, history.step)
        gather()  # none trains until all can take a signal
        if cfg.profile:
            last_step = min(history.total_steps, cfg.stop_at or history.total_steps)
            clock.listener = Tracer(self.out, last_step - history.step)
        results.introduce(self.forward)

    def check_task(self) -> None:
        """Code that has passed once is not checked again, unless its batches are now cut and were not."""
        earlier = self.earlier
        is_same_code = earlier.get("code") and not code_record.edited(earlier["code"], self.config["code"])
        is_newly_cut = earlier.get("micro_batches") == 1 and self.forward.batches.cutter.count > 1
        if not is_same_code or is_newly_cut or (branching.is_waiting(earlier) and self.config["origin"]["changed"]):
            additivity.check(self.forward)
            reads.refuse_unread(self.cfg)
        reads.stop()
        self.forward.state.require_unsaved_unchanged()

    def check_best(self) -> None:
        """Later probes must be comparable with its score."""
        cfg, best = self.cfg, self.best
        best.forget_if_damaged()
        best.mend()
        if (origin := self.origin_here()) and branching.changes_the_monitor(origin):
            best.forget()
        elif self.earlier and upgrade.followed_the_wrong_way(self.earlier, cfg):
            warn(f"{cfg.monitor} was followed the wrong way up to here, so the choice of the best weights starts anew")
            best.forget()
        rows_before = {best.probe_rows, self.earlier.get("settings", {}).get("probe_rows", cfg.probe_rows)}
        if best.score < math.inf and rows_before != {cfg.probe_rows} and cfg.eval_every and best.has_weights():
            best.score_again()

    def write_config(self) -> None:
        self.config |= identity.layout_of(self.forward) | self.inputs.record()
        small_files.write(self.out, "config.json", json.dumps(self.config, indent=2) + "\n")

    def write_sources(self) -> None:
        """To be read, and never to be run."""
        invocation, batches = self.cfg.invocation, self.forward.batches
        small_files.write(self.out, "model.txt", secrets.masked_text(f"{self.forward.model}\n"))
        texts = {"source/meta.json": secrets.as_json(batches.meta)}
        if batches.first_meta:
            texts[small_files.FIRST_META] = secrets.as_json(batches.first_meta)
        for name, path in invocation.sources.items():
            copy = f"source/{path.stem}-{invocation.code[name]['hash'][:8]}.py.txt"
            texts[copy] = secrets.masked_text(path.read_text(encoding="utf-8", errors="replace"))
        for name, text in texts.items():
            if not (self.earlier and (self.out / name).exists()):
                small_files.write(self.out, name, text)

    def stop_is_requested(self, step: int) -> bool:
        """By a signal, a STOP file, --max-minutes or --stop-at. All processes give the same answer."""
        return "stop" in self.requests.due_at(step) or (self.cfg.stop_at is not None and step >= self.cfg.stop_at)

    def checkpoint_is_due(self, step: int) -> bool:
        """By --checkpoint-every, --checkpoint-minutes or --keep-steps. All processes give the same answer."""
        self.saver.raise_error()
        every, kept = self.cfg.checkpoint_every, self.cfg.keep_steps or []
        return "save" in self.requests.due_at(step) or bool(every and step % every == 0) or step in kept

    def write_checkpoint(self, step: int, state: dict[str, Any]) -> None:
        """Copies the tensors, and writes them in the background. What differs between processes is saved for each."""
        if step == self.saved_step:
            return
        clock.enter("save")
        self.check_sources()
        model = self.forward.state
        if not self.cfg.strategy:
            agreement.require_same_weights(model)
        state = state | {name: part.state_dict() for name, part in self.own_state().items()}
        if "model" in state:
            state["model"] = model.without_unsaved(state["model"])
        common = {f"model/{name}" for name in model.weight_names}
        entries, size = own_entries(state, common, all_own=bool(self.cfg.strategy))
        if here.rank == 0 and self.config["micro_batches"] != identity.layout_of(self.forward)["micro_batches"]:
            self.write_config()
        self.saver.write(run_files.checkpoint_at(self.out, step), entries, size)
        self.saved_step, self.requests.saved_at = step, time.monotonic()

    def check_sources(self, thorough: bool = False) -> None:
        """Before anything is saved: what the run does not save must be as it was."""
        if self.inputs.require_unchanged(thorough) and here.rank == 0:
            self.write_config()
        self.forward.state.require_unsaved_unchanged()

    def monitored(self, scores: dict[str, float]) -> float | None:
        """--monitor, with the sign that makes lower better. None without validation rows."""
        if not direction.is_monitored(self.cfg, self.forward.batches.held_out_names):
            return None
        return direction.monitored_score(self.cfg, scores)

    def save_best(self, weight_sets: dict[str, Any], score: float) -> None:
        self.check_sources()
        self.best.keep(weight_sets, score, self.history.step)

    def save_final(self, weight_sets: dict[str, Any]) -> dict[str, Any]:
        """Writes final/, and returns the weights in best/."""
        require(self.history.meter.counts()["count"], "the train split holds no targets; check the data")
        self.saver.finish()
        self.check_sources()
        return self.best.keep_final(weight_sets)

    def finish(self, status: str, scores: Any = None, totals: Any = None, previews: Any = None) -> dict[str, Any]:
        """With those of the best weights, unless the run was stopped. Writes the summary, and returns it."""
        self.saver.finish()
        forward, counts = self.forward, self.history.meter.counts()
        summary: dict[str, Any] = {"status": status, "step": self.history.step, "processes": here.processes}
        summary["parameters"] = sum(weight.numel() for weight in forward.model.parameters())
        summary |= {"train/count": counts["count"], "train/skipped": counts["skipped"]}
        if status != "stopped":
            self.check_sources(thorough=True)
            summary["best_step"] = self.best.step(otherwise=summary["step"])
            self.history.log({f"best/{name}": item for name, item in previews.items()})
            for name, text in previews.items():
                if isinstance(text, str):
                    log.info(f"\n{name}:\n{text}\n")
            summary |= results.reviewed(forward, scores, totals)
            results.doubt(summary, forward, self.history.meter.first_skipped)
            if here.rank == 0 and hasattr(forward.task, "export"):
                saved_model.export(forward.task, self.cfg, forward.batches.meta, self.out)
                self.inputs.release_exports()
                self.write_config()
        summary["perf/duration_seconds"] = gather(round(self.history.seconds(), 2))[0]
        summary["warnings"] = self.state_dict()["warnings"]
        if here.rank == 0:
            write_json(self.out / "summary.json", summary)
            if (self.out / "STOP").is_file():
                run_files.remove(self.out, self.out / "STOP")
        return results.announce(summary, self.out, self.cfg)

    def state_dict(self) -> dict[str, Any]:
        lines = dict.fromkeys(line for own in gather(warnings.lines) for line in own)
        return {"best_score": gather(self.best.score)[0], "probe_rows": self.best.probe_rows, "warnings": list(lines)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.best.score, self.best.probe_rows = saved["best_score"], saved.get("probe_rows", self.best.probe_rows)
        warnings.lines[:0] = [line for line in saved["warnings"] if line not in warnings.lines]
