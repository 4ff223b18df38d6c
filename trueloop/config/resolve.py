"""From the command line to a task and its `cfg`: the layers of settings, and the folder's name."""

import difflib
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar, get_type_hints

from trueloop.base import run_files, secrets
from trueloop.base.files import digest
from trueloop.config import code_record, flags, inheritance, trust
from trueloop.config.conflicts import check_conflicts
from trueloop.config.help import Help
from trueloop.config.invocation import Invocation, scale_to_batch_size, tell, trains
from trueloop.config.launcher import read_launcher
from trueloop.config.plugins import defaults_of, home_of, load_requested_files
from trueloop.config.privacy import Privacy
from trueloop.messages import flag, log, require
from trueloop.processes import CPU
from trueloop.rules import FORMAT
from trueloop.rules.defaults import earlier_settings, earlier_strategy_options
from trueloop.rules.folder import FolderRules
from trueloop.settings import GROUPS, YIELDS, RarerRecipe, Settings

C = TypeVar("C", bound=Settings)
PATHS = ("task", "data", "init_from", "strategy", "out", "config")
# These decide which files are loaded, and so are needed before those files' own flags are known.
EARLY = ("task", "strategy", "shards", "trackers", "out", "evaluate", "predict")
OURS = get_type_hints(Settings, include_extras=True)
FREE = OURS.keys() - inspect.get_annotations(RarerRecipe).keys()  # those of ours that do not shape the result
WATCHING = {"eval_every", "probe_rows"}  # which do, where probes end the run or cut its rate


@dataclass
class Declared:
    """Every setting that `Config` and the loaded files declare."""

    kinds: dict[str, Any]
    owners: dict[str, type]  # the class in which each field stands
    defaults: dict[str, Any]
    own: set[str]  # the user's, with those that have taken the name of a flag that yields

    @classmethod
    def by(cls, config: type, files: dict[str, Any]) -> "Declared":
        declared = cls({}, {}, {}, set())
        for options in [config, *(file.Options for file in files.values() if hasattr(file, "Options"))]:
            hints = get_type_hints(options, include_extras=True)
            values = options()
            for name in (field.name for field in fields(options)):
                owner = next(base for base in options.__mro__ if name in inspect.get_annotations(base))
                if name in declared.owners and issubclass(config, owner):  # only inherited from Config
                    continue
                declared.kinds[name] = hints[name]
                declared.owners[name] = owner
                declared.defaults[name] = getattr(values, name)
                if owner not in GROUPS and (name not in OURS or YIELDS in flags.annotations(OURS[name])):
                    declared.own.add(name)
        return declared


def resolve(
    argv: list[str], config: type[C], launched: bool = True, probe: Callable | None = None, inherits: bool | Path = True
) -> tuple[Any, C]:
    """Defaults < the task's DEFAULTS < the saved run that the command uses or branches < YAML < flags.

    `inherits` may name that run, or forbid to look for one.
    """
    script = sys.modules[config.__module__]
    words = read_words(argv, read_launcher() if launched else {})
    early = {name: flags.convert(name, words[name], OURS[name]) for name in words if name in EARLY}
    training = not (early.get("evaluate") or "predict" in early)
    parent = inherits if isinstance(inherits, Path) else inheritance.parent_of(words) if inherits and training else None
    used = parent or (Path(early["out"]) if "out" in early and not training else None)
    stored = run_files.read_config(used) if used else {"shaping": {}}
    chosen = {name: stored["settings"].get(name) for name in ("strategy", "shards", "trackers")} if parent else {}
    chosen["task"] = stored["shaping"].get("task")
    for role in ("task", "strategy"):
        if used and chosen.get(role) and role not in early:
            trust.require_trusted(chosen[role], used, home_of(script), role)
    files = load_requested_files(script, (chosen | early).get("task"), chosen | early, training)
    declared = Declared.by(config, files)
    if parent and inherits is True and declared.own & {"branch", "replay"} & words.keys():  # the user's own flags
        return resolve(argv, config, launched, probe, inherits=False)
    privacy, free = Privacy(declared.kinds), free_settings(files, declared)
    if "help" in words and "help" not in declared.kinds:
        shown = privacy.written(declared.defaults | defaults_of(files))
        may_change = free | set(filter(privacy.is_declared, shown))
        intro = files["task"] if files["task"].__doc__ else script
        Help(config, declared.owners, declared.kinds, shown, may_change).show(intro, words["help"][-1])
    if unknown := (defaults_of(files) | words).keys() - declared.kinds.keys():
        [closest] = difflib.get_close_matches(min(unknown), declared.kinds, n=1, cutoff=0)
        raise ValueError(f"unknown setting {flag(min(unknown))}; is it {flag(closest)}?")
    given = {name: flags.convert(name, words[name], declared.kinds[name]) for name in words}
    saved = saved_settings(stored, free, declared.own)
    formats: Iterable[int] = range(1, FORMAT + 1)
    if parent:
        saved = inheritance.inherited(stored, declared.kinds, declared.own, given)
        formats = [stored.get("began_in_format", 1)]

    code, sources = code_record.of(script, files)
    for run_format in formats:  # a run that began in an earlier one keeps the defaults of then
        earlier = earlier_settings(script, files, declared.owners, run_format)
        defaults = (earlier.defaults or getattr(files["task"], "DEFAULTS", {})) | earlier.added
        defaults |= defaults_of({role: file for role, file in files.items() if role != "task"})
        options = declared.defaults | earlier_strategy_options(declared.owners, sources.values(), run_format)
        settings = options | overlay(overlay(defaults, saved), given)
        common, shaping = common_settings(settings, declared), shaping_settings(settings, free)
        name = folder_name(shaping, earlier.added, privacy, FolderRules.of_format(run_format))
        if parent and common.branch:
            name = f"{Path(common.branch).name}-{name.rpartition('-')[2]}"
        out = Path(asked_folder(config, settings) or default_folder(name, code, common, run_format))
        if run_files.began_in(out) == run_format and not common.restart:
            break

    trust.require_own_consent(saved, options | defaults, given)
    privacy.note(settings, given)
    strategy = files["strategy"].__name__ if "strategy" in files else None
    written, shaping = privacy.written(settings), privacy.identifying(shaping)
    names = set(given) | (inheritance.given_then(stored, saved, options | defaults) if parent else set())
    record = Invocation(common, written, shaping, names, declared.own, run_format, strategy, code, sources, probe)
    cfg = new_cfg(config, settings | privacy.recalled(saved, options | defaults, given), record, out)
    for name, value in settings.items():
        flags.check_limits(name, value, declared.kinds.get(name))
    task = as_task(files["task"])
    check_conflicts(task, cfg, given)
    scale_to_batch_size(cfg)
    return task, cfg


def saved_settings(stored: dict[str, Any], free: set[str], own: set[str]) -> dict[str, Any]:
    """Those that shaped a run. Its folder has no say in others of ours, such as --allow-edits."""
    shaping = {name: value for name, value in stored["shaping"].items() if name not in FREE - WATCHING - own}
    left_out = {name: value for name, value in stored.get("settings", {}).items() if name not in free}
    return {name: value for name, value in left_out.items() if secrets.is_hidden(name, value)} | shaping


def as_task(module: ModuleType) -> SimpleNamespace:
    """The module's names. An imported `defaults_for` is left out: it belongs to DEFAULTS that may be replaced here."""
    names = dict(vars(module))
    if getattr(names.get("defaults_for"), "__globals__", None) is not vars(module):
        names.pop("defaults_for", None)
    return SimpleNamespace(**names)


def read_words(argv: list[str], launchers: flags.Words) -> flags.Words:
    words = flags.read_flags(argv)
    if "config" in words:
        path = " ".join(words["config"][-1])
        require(path, "--config is empty; give a path, or drop the flag")
        words = overlay(flags.read_yaml(Path(path).expanduser()), words)
    for name, value in launchers.items():
        agrees = words.setdefault(name, value)[-1] == value[-1]
        require(agrees, f"{flag(name)} contradicts the launcher's {value[-1][0]}; drop one")
    for name in words.keys() & PATHS:
        require(words[name][-1] != [""], f"{flag(name)} is empty; give a path, or drop the flag")
        words[name] = [[os.path.expanduser(word) for word in words[name][-1]]]
    return words


def overlay(below: dict, above: dict) -> dict:
    """Two layers of settings. One above replaces the other way to say the same below."""
    for twins in ({"steps", "epochs"}, {"micro_batch_size", "gradient_accumulation_steps"}):
        if twins & above.keys():
            below = {name: value for name, value in below.items() if name not in twins}
    return below | above


def common_settings(settings: dict, declared: Declared) -> Settings:
    common = Settings(**{name: settings[name] for name in OURS.keys() - declared.own})
    common.restart &= not is_repeated()
    return common


def as_config(config: type[C], settings: dict) -> C:
    return config(**{field.name: settings[field.name] for field in fields(config)})


def new_cfg(config: type[C], settings: dict, record: Invocation, out: Path) -> C:
    cfg = as_config(config, settings)
    vars(cfg).update({name: value for name, value in settings.items() if name not in vars(cfg)})
    vars(cfg).update(invocation=record, out=str(out))
    tell(cfg, rank=0, processes=1, device=CPU, given=record.given, run_format=record.format)
    tell(cfg, meta=None, new_data=False, warm_start=False)
    return cfg


def free_settings(files: dict[str, Any], declared: Declared) -> set[str]:
    """Those that may change in mid-run."""
    free = (FREE - declared.own).union(*(getattr(file, "MAY_CHANGE", ()) for file in files.values()))
    return free | {name for name, owner in declared.owners.items() if name in vars(owner).get("MAY_CHANGE", ())}


def shaping_settings(settings: dict, free: set[str]) -> dict:
    """Those that shape the result, and so name the run and must stay as they are."""
    if settings["patience"] or settings["schedule"] == "plateau":
        free = free - WATCHING
    return {name: settings[name] for name in sorted(settings.keys() - free)}


def asked_folder(config: type[Settings], settings: dict) -> str | None:
    """--out, unless the user's `Config` works it out from other settings."""
    return as_config(config, settings).out if hasattr(config, "__post_init__") else settings["out"]


def folder_name(shaping: dict, added: dict, privacy: Privacy, rules: FolderRules) -> str:
    """`added` are the settings that the run's release did not have, with the values that it implied."""
    if rules.doubtful_values_count:
        shaping = privacy.identifying(shaping)
    elif rules.secrets_shape_nothing:
        public = [name for name, value in shaping.items() if not secrets.is_secret_in_format_3(name, value)]
        shaping = {name: secrets.masked(shaping[name]) for name in public}
    implied = {name for name, value in added.items() if shaping.get(name) == value}
    naming = {name: value for name, value in shaping.items() if value is not None and name not in implied}
    return f"{Path(shaping['task'] or 'train').stem}-{digest(naming)[:8]}"


def default_folder(name: str, code: code_record.Record, common: Settings, run_format: int) -> Path:
    """Edited code gets a folder beside that of the first."""
    folder = Path("runs", name)
    if run_files.began_in(folder) is None:
        return folder
    edited = code_record.edited(run_files.read_config(folder).get("code"), code)
    sibling = folder.with_name(f"{folder.name}-{code_record.name(code)}")
    if edited and sibling.exists():
        return sibling
    if not edited or common.allow_edits:
        return folder
    require(trains(common), f"{edited} changed since {folder} was trained; give --out {folder}")
    if run_format == run_files.began_in(folder):
        log.info(f"{edited} changed since {folder}, so this is a new run; --allow-edits continues that one")
    return sibling


def is_repeated() -> bool:
    """--restart acts once, and not again when the launcher or SLURM starts the same command after a failure."""
    return any(os.getenv(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
