"""`trueloop init`: a folder of one's own with train.py, its task, the plumbing and a smoke test."""

import argparse
import inspect
import re
import sys
from pathlib import Path

from trueloop import samples, single_file
from trueloop.plugins import PACKAGE, TEMPLATE

TABLE_PACKAGES = ["pandas>=2.2", "openpyxl", "defusedxml"]
FOR_INIT = {"__main__.py", "project.py", "samples.py", "single_file.py", "smoke_test.txt"}  # of no use in a project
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
    parser.add_argument("--single-file", action="store_true", help="put the plumbing at the end of train.py")
    args = parser.parse_args(argv)
    try:
        write_project(args.folder, project_files(args.task, args.single_file))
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


def project_files(task: str | None, in_one_file: bool = False) -> dict[str, str]:
    names = ["train.py", "accelerate_config.yaml", "requirements.txt", "Makefile"]
    names += ["tasks/__init__.py", f"tasks/{task}.py"] if task else []
    names += [] if in_one_file else [f"strategies/{path.name}" for path in TEMPLATE.glob("strategies/*.py")]
    files = {name: (TEMPLATE / name).read_text(encoding="utf-8") for name in sorted(names)}
    if in_one_file:
        files["train.py"] = single_file.bundle(files["train.py"], [files[f"tasks/{task}.py"]] if task else [])
    else:
        files |= package_files()
    files["Makefile"] = files["Makefile"].split("\n# Targets for work on trueloop itself.")[0]
    if task:
        files["Makefile"] = files["Makefile"].replace("train.py $(ARGS)", f"train.py --task {task} $(ARGS)")
        files["requirements.txt"] += "".join(f"{package}\n" for package in TASK_PACKAGES[task])
    files[".gitignore"] = ".venv/\nruns/\n__pycache__/\n"
    files["tests/test_smoke.py"] = smoke_test(task)
    return files


def package_files() -> dict[str, str]:
    """A copy of the package, so that the project depends on no installed one."""
    paths = [path.relative_to(PACKAGE) for path in [*PACKAGE.rglob("*.py"), PACKAGE / "shipped.json"]]
    kept = [path for path in sorted(paths) if path.parts[0] not in ("template", *FOR_INIT)]
    return {f"trueloop/{path.as_posix()}": (PACKAGE / path).read_text(encoding="utf-8") for path in kept}


def smoke_test(task: str | None) -> str:
    sample = inspect.getsource(getattr(samples, task or "text"))
    test = (PACKAGE / "smoke_test.txt").read_text(encoding="utf-8")
    return test.replace("SAMPLE\n", re.sub(r"^def \w+", "def write_sample", sample))
