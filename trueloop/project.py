"""`trueloop init`: a folder of one's own with train.py, what its task needs, and a smoke test."""

import argparse
import ast
import inspect
import re
import sys
from pathlib import Path

from trueloop import samples

PACKAGE = Path(__file__).resolve().parent
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parent  # a wheel, or the checkout
TABLE_PACKAGES = ["pandas>=2.2", "openpyxl", "defusedxml"]
TASK_PACKAGES = {
    "tabular": TABLE_PACKAGES,
    "forecast": TABLE_PACKAGES,
    "seq2seq": TABLE_PACKAGES,
    "images": ["pillow"],
    "classify": [*TABLE_PACKAGES, "transformers"],
    "finetune": [*TABLE_PACKAGES, "transformers", "peft"],
}


def init_command(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="trueloop init", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--task", choices=list(TASK_PACKAGES), help="default: the GPT inside train.py")
    args = parser.parse_args(argv)
    try:
        write_project(args.folder, project_files(args.task))
    except OSError as error:
        sys.exit(f"error: {error}")
    flags = ' ARGS="--data FILE"' if args.task else ""
    print(f"{args.folder} is ready. In it, run `make test`, and then `make train{flags}`.")


def write_project(folder: Path, files: dict[str, str]) -> None:
    """All of the files or, if one of them is there already, none."""
    if taken := [name for name in files if (folder / name).exists()]:
        raise FileExistsError(f"{folder} already has {', '.join(taken[:3])}; give a new folder")
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def project_files(task: str | None) -> dict[str, str]:
    names = ["train.py", "accelerate_config.yaml", "requirements.txt", "Makefile"]
    names += [f"extras/{path.name}" for path in (TEMPLATE / "extras").glob("*.py")]  # any flag may ask for one
    names += ["tasks/__init__.py", *imported_files(f"tasks/{task}.py", set())] if task else []
    files = {name: (TEMPLATE / name).read_text(encoding="utf-8") for name in sorted(names)}
    files["Makefile"] = files["Makefile"].split("\n# Targets for work on trueloop itself.")[0]
    if task:
        files["Makefile"] = files["Makefile"].replace("train.py $(ARGS)", f"train.py --task {task} $(ARGS)")
        files["requirements.txt"] += "".join(f"{package}\n" for package in TASK_PACKAGES[task])
    files[".gitignore"] = ".venv/\nruns/\n__pycache__/\n"
    files["tests/test_smoke.py"] = smoke_test(task)
    return files


def imported_files(name: str, found: set[str]) -> set[str]:
    """A file of tasks/, and those that it imports, directly or not."""
    found.add(name)
    for node in ast.walk(ast.parse((TEMPLATE / name).read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and re.match(r"tasks\b", node.module or ""):
            modules = [f"tasks.{alias.name}" for alias in node.names] if node.module == "tasks" else [node.module]
            for path in {f"{module}".replace(".", "/") + ".py" for module in modules} - found:
                imported_files(path, found)
    return found


def smoke_test(task: str | None) -> str:
    sample = inspect.getsource(getattr(samples, task or "text"))
    test = (PACKAGE / "smoke_test.txt").read_text(encoding="utf-8")
    return test.replace("SAMPLE\n", re.sub(r"^def \w+", "def write_sample", sample))
