"""The shape of the project: a short train.py, imports that run one way, and settings that a user can add."""

import ast
import graphlib
import json
import re
import sys
import tokenize
from dataclasses import dataclass

import pytest
import reference
from helpers import (
    ROOT,
    TOY,
    TRAIN,
    assert_close,
    batches_of,
    configured,
    execute,
    read_journal,
    run,
    toy,
    weights,
    words,
)

import train
from trueloop.cli import init as project
from trueloop.config import code_record
from trueloop.config.resolve import resolve

PACKAGE = ROOT / "trueloop"
GROUND = {"base", "rules", "messages", "optional", "settings", "processes", "encoding"}
FLOORS = [GROUND, {"config"}, {"loading"}, {"forward"}, {"optim", "replicas"}, {"storage"}, {"cli", "compare"}]
OF_TASKS = {"text", "tables", "images", "language", "tasklib", "batching", "charts", "classification"}


def imports_of(path):
    """Every name that may be a module, wherever in the file it is imported."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def imported(path):
    return {name.split(".")[0] for name in imports_of(path)}


def test_train_py_can_be_read_in_one_sitting():
    kinds = (tokenize.NAME, tokenize.OP, tokenize.NUMBER, tokenize.STRING)
    with TRAIN.open(encoding="utf-8") as file:
        tokens = sum(token.type in kinds for token in tokenize.generate_tokens(file.readline))
    assert len(TRAIN.read_text().splitlines()) <= 400
    assert tokens <= 3300
    assert len([name for name in imports_of(TRAIN) if name.startswith("trueloop")]) <= 20


def test_imports_run_one_way():
    for path in PACKAGE.rglob("*.py"):
        assert not imported(path) & {"train", "tasks", "strategies"}, path
    for path in [*ROOT.glob("tasks/*.py"), *ROOT.glob("strategies/*.py")]:
        assert "train" not in imported(path), path
    assert not imported(TRAIN) & {"tasks", "strategies"}


def test_the_package_has_floors_and_no_circle_of_imports():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    needs = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports_of(path)} & paths.keys()
        for module, path in paths.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(paths)
    assert len(list(PACKAGE.glob("*.py"))) <= 12
    for module, others in needs.items():
        if module not in ("trueloop", "trueloop.__main__"):
            home = module.split(".")[1]
            floor = next((number for number, names in enumerate(FLOORS) if home in names), None)
            allowed = GROUND | OF_TASKS if home in OF_TASKS else set().union(*FLOORS[: floor + 1])
            assert {f"{other}.".split(".")[1] for other in others} <= allowed, module
        assert "TYPE_CHECKING" not in paths[module].read_text(), module


def test_tasks_and_strategies_hold_nothing_else():
    assert {path.stem for path in ROOT.glob("tasks/[!_]*.py")} == set(project.TASK_PACKAGES)
    for path in ROOT.glob("strategies/[!_]*.py"):
        assert re.search(r"^(def )?(sync|after_update)\b", path.read_text(), re.MULTILINE), path


def test_the_hashes_of_the_shipped_files_are_current():
    assert json.loads(code_record.SHIPPED.read_text()) == code_record.shipped_hashes(), "run `make shipped`"


def test_each_function_of_train_py_is_used_there():
    tree = ast.parse(TRAIN.read_text().partition("# ==== End of the task")[2].partition("\n")[2])
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert {node.name for node in tree.body if isinstance(node, ast.FunctionDef)} <= used


@dataclass
class Edited(train.Config):
    max_len: int = 0  # a name that looks like one of ours
    rank: int = 4  # of a LoRA, say
    restart: float = 0.5  # the name of a newer flag


def run_edited(monkeypatch, *flags):
    monkeypatch.setattr(train, "Config", Edited)
    return run(*flags)


def test_a_field_added_to_config_is_a_flag_that_shapes_the_result(tmp_path, monkeypatch, capsys):
    def folder(flags):
        return resolve(words("--task", TOY, flags), Edited)[1].out

    assert len({folder(flags) for flags in ("", "--max-len 3", "--rank 8", "--restart 0.1")}) == 4
    cfg = resolve(words("--task", TOY, "--rank 8 --restart 0.1"), Edited)[1]
    assert (cfg.max_len, cfg.rank, cfg.restart) == (0, 8, 0.1)
    run_edited(monkeypatch, *toy(tmp_path, "--stop-at 2"))
    with pytest.raises(ValueError, match=r"--restart 0\.5, not 0\.1"):
        run_edited(monkeypatch, *toy(tmp_path, "--restart 0.1"))
    assert run_edited(monkeypatch, *toy(tmp_path))["status"] == "finished"
    with pytest.raises(SystemExit):
        resolve(words("--task", TOY, "--help all"), Edited)
    assert "--rank int  (default: 4)\n        of a LoRA, say" in capsys.readouterr().out


def test_a_tasks_option_wins_over_a_newer_flag(tmp_path):
    fields = "gradient_accumulation_steps: int = 4\n    use: str = 'mine'\n    step: float = 0.5"
    check = "assert (cfg.gradient_accumulation_steps, cfg.use, cfg.step) == (2, 'mine', 0.5) and len(batch[0]) != 4"
    source = f"import toy_task\nfrom toy_task import *\n@dataclass\nclass Options(Options):\n    {fields}\n"
    source += f"def run_batch(model, batch, cfg):\n    {check}\n    return toy_task.run_batch(model, batch, cfg)"
    (tmp_path / "task.py").write_text(source)
    run("--task", tmp_path / "task.py", "--out", tmp_path, "--gradient-accumulation-steps 2")
    assert run("--out", tmp_path, "--evaluate")["val/loss"] > 0


def test_help_comes_in_groups_with_the_common_flags_first(capsys):
    with pytest.raises(SystemExit):
        configured("--help all")
    text = capsys.readouterr().out
    places = [
        text.index(f"\n{part}") for part in ("Common", "--data", "The task's", "--width", "Hardware", "--compile")
    ]
    assert places == sorted(places) and "the batch does not grow" in text


@pytest.mark.parametrize(("passes", "sizes"), [(3, [2, 3, 3]), (5, [1, 2, 1, 2, 2]), (20, [1] * 8)])
def test_gradient_accumulation_steps_cut_the_batch(tmp_path, passes, sizes):
    expected, _ = reference.sgd(batches_of(tmp_path / "rows"))
    run(*toy(tmp_path / "run", "--gradient-accumulation-steps", passes, "--journal", tmp_path))
    assert [len(rows) for _, rows in read_journal(tmp_path)[: len(sizes)]] == sizes
    assert_close(weights(tmp_path / "run"), expected, 1e-6)


def test_a_start_imports_nothing_slow_that_it_does_not_use(tmp_path):
    slow = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "datasets", "pandas"]
    flags = words(
        "--width 8 --layers 1 --steps 2 --checkpoint-every 0 --val-fraction 1e-4 --test-fraction 0 --out", tmp_path
    )
    program = f"import sys, train; train.main({flags}); print([name for name in {slow} if name in sys.modules])"
    assert execute([sys.executable, "-c", program], cwd=ROOT).stdout.endswith("[]\n")
