"""--branch and --replay: reaching any update of a run again, by driving `train` in a copy of its folder."""

import logging
import math
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trueloop.base import run_files, secrets
from trueloop.base.files import digest
from trueloop.cli.start import processes
from trueloop.config import code_record, flags
from trueloop.config.inheritance import branch_point
from trueloop.config.invocation import out_of
from trueloop.config.resolve import resolve
from trueloop.forward.autopsy import Autopsy
from trueloop.forward.spikes import command
from trueloop.messages import is_main, log, require, start_logging, warn
from trueloop.processes import gather, here
from trueloop.settings import Settings
from trueloop.storage import branching
from trueloop.storage.claim import claim

MOST_SHOWN = 5
STANDS_OUT = 10  # times the loss of all other rows together


@dataclass
class Driver:
    run: Callable[[Any, Settings], dict]  # one call of the script's `train`
    config: type[Settings]
    task: Any
    cfg: Settings

    def on_main(self, work: Callable[[], Any]) -> Any:
        """While the other processes wait. All get its result."""
        with processes(self.cfg):
            return gather(work() if here.rank == 0 else None)[0]

    def branch(self) -> dict[str, Any]:
        cfg, out, common = self.cfg, out_of(self.cfg), self.cfg.invocation.common
        parent, step = branch_point(str(common.branch))
        if not self.on_main(lambda: run_files.holds_work(out)) or common.restart:
            require(out.resolve() != parent.resolve(), "a branch needs a folder of its own; give another --out")
            source = holder_of(parent, step)
            branching.changed_settings(run_files.read_config(source), cfg)
            staged = out.with_name(f".{out.name}.{digest(str(source.resolve()), step)[:8]}.draft")
            origin = {"run": str(parent), "step": step, "differs_from": self.reach(source, step, step, staged)}
            with processes(cfg):
                claim(out, common.restart)
                if here.rank == 0:
                    branching.graft(staged, out, origin)
                    shutil.rmtree(staged)
            common.restart = False
            start_logging()
        try:
            return self.run(self.task, cfg)
        except ValueError:
            if is_main() and run_files.began_in(out) and branching.is_waiting(run_files.read_config(out)):
                run_files.remove_all(out)  # a branch that was refused leaves no copy of its parent
            raise

    def replay(self) -> dict[str, Any]:
        out, step = out_of(self.cfg), self.cfg.invocation.common.replay or 0
        require(run_files.began_in(out), "--replay needs --out, with a run folder")
        source, autopsy = holder_of(out, step - 1), Autopsy(step)
        top = Path(self.on_main(lambda: tempfile.mkdtemp(prefix="trueloop-replay-")))
        try:
            if differs_from := self.reach(source, step - 1, step, top / "run", autopsy):
                warn(branching.not_reproduced(str(out), differs_from))
        finally:
            if is_main():
                shutil.rmtree(top)
        report(autopsy, out, self.cfg.invocation.common.skip_rows or [])
        return {"rows": autopsy.losses, "layers": autopsy.norms, "not_finite": autopsy.first_not_finite}

    def reach(self, source: Path, latest: int, step: int, folder: Path, autopsy: Autopsy | None = None) -> int | None:
        """Train a copy from a checkpoint up to `latest` until `step`. Returns where its history first differs."""
        stored = run_files.read_config(source)
        require(step <= stored["total_steps"], f"{source} has only {stored['total_steps']} updates")

        def stage() -> int | None:
            shutil.rmtree(folder, ignore_errors=True)
            start = branching.copy_up_to(source, latest, folder)
            if start != latest and (edited := code_record.edited(stored.get("code"), self.cfg.invocation.code)):
                shutil.rmtree(folder)
                kept = run_files.list_of_steps(source)
                advice = f"set it back, or start from one of its checkpoints ({kept or 'it has none'})"
                raise ValueError(f"{edited} changed since {source} was trained, so it cannot train forward; {advice}")
            return start

        if (start := self.on_main(stage)) == step:
            return None
        log.info(f"training forward from step {start or 0} of {source} to step {step}")
        try:
            summary = self.train_forward(source, stored, step, folder, autopsy)
            reached = summary["step"]
            require(reached == step, f"the run was {summary['status']} at step {reached}, before {step}")
        except BaseException:
            if is_main():
                shutil.rmtree(folder, ignore_errors=True)
            raise
        return first_difference(folder, source, start or 0, step)

    def train_forward(self, source: Path, stored: dict, step: int, folder: Path, autopsy: Autopsy | None) -> dict:
        """With the run's own settings, but for where its code, data and secrets are now."""
        invocation = self.cfg.invocation
        places = {"task", "strategy", *stored.get("inputs", ["data"])}
        hidden = {name for name, value in invocation.settings.items() if secrets.MASK in str(value)}
        again = {name: getattr(self.cfg, name) for name in (places | hidden) & invocation.given}
        again = {name: value for name, value in again.items() if isinstance(value, str | list | Path)}
        task, cfg = resolve(
            [*flags.as_words(again), f"--out={folder}"], self.config, probe=invocation.probe, inherits=source
        )
        vars(cfg).update(stop_at=step, trackers=["none"], checkpoint_every=max(step, 1), keep_steps=None)
        cfg.invocation.common.allow_edits = True  # `stage` has seen to that
        vars(cfg)["invocation"] = replace(cfg.invocation, observers=(autopsy.attach,) if autopsy else ())
        log.setLevel(logging.ERROR)  # the parent has said all of that
        try:
            return self.run(task, cfg)
        finally:
            start_logging()


def holder_of(run: Path, step: int) -> Path:
    """The run that made this step. A branch has its parent's history up to its origin."""
    config, seen = run_files.read_config(run), {run}
    while (origin := config.get("origin")) and step < origin["step"] and Path(origin["run"]) not in seen:
        seen.add(run := Path(origin["run"]))
        config = run_files.read_config(run)
    return run


def first_difference(ours: Path, theirs: Path, start: int, end: int) -> int | None:
    one, other = run_files.read_history(ours), run_files.read_history(theirs)
    shared = [(name, step) for name in one.keys() & other.keys() for step in one[name].keys() & other[name].keys()]
    compared = [(name, step) for name, step in shared if start < step <= end and name.endswith(("/loss", "/grad_norm"))]
    if not compared:
        log.info(f"{theirs} logged nothing from step {start + 1} to {end}, so there is nothing to compare with")
    return min((step for name, step in compared if repr(one[name][step]) != repr(other[name][step])), default=None)


def report(autopsy: Autopsy, out: Path, skipped_before: list[int]) -> None:
    lines = [f"update {autopsy.step} of {out}"]
    rows = largest_first(autopsy.losses)
    if rows:
        median = f"the median is {rows[len(rows) // 2][1]:.4g}"
        lines.append(f"the rows with the largest loss, by their number in the train split ({median}):")
        lines += [f"  row {row}: {loss:.4g}" for row, loss in rows[:MOST_SHOWN]]
    else:
        lines.append("batch_loss couples the rows, so none has a loss of its own")
    lines.append("the layers with the largest gradient, of the summed loss:")
    lines += [f"  {name}: {norm:.4g}" for name, norm in largest_first(autopsy.norms)[:MOST_SHOWN]]
    if not all(map(math.isfinite, [*autopsy.losses.values(), *autopsy.norms.values()])):
        cause = f"the first output that was not finite is that of {autopsy.first_not_finite}"
        otherwise = "every module's output was finite, so look at the loss and its gradient"
        lines.append(f"the update was skipped; {cause if autopsy.first_not_finite else otherwise}")
    if odd := [row for row in standing_out(rows) if isinstance(row, int)]:
        mended = command("--branch", f"{out}@{autopsy.step - 1}", "--skip-rows", *sorted({*skipped_before, *odd}))
        lines.append(f"to go on without the rows that stand out: {mended}")
    log.info("\n".join(lines))


def standing_out(rows: list[tuple[Any, float]]) -> list[Any]:
    """As many as can be, of the first half."""
    for count in range(len(rows) // 2, 0, -1):
        rest = sum(abs(loss) for _, loss in rows[count:])
        if math.isfinite(rest) and not rows[count - 1][1] <= STANDS_OUT * rest:
            return [row for row, _ in rows[:count]]
    return []


def largest_first(values: dict[Any, float]) -> list[tuple[Any, float]]:
    return sorted(values.items(), key=lambda item: -math.inf if math.isnan(item[1]) else -item[1])
