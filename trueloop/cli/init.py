"""`trueloop init`: a folder of one's own with train.py, its task, a smoke test, and trueloop as a wheel."""

import argparse
import inspect
import os
import re
import sys
from pathlib import Path

from trueloop.cli import samples, wheel
from trueloop.config.plugins import PACKAGE, TEMPLATE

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
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--editable", action="store_true", help="a copy of the package to edit, in place of the wheel")
    form.add_argument("--single-file", action="store_true", help="a short train.py that needs no package and does less")
    args = parser.parse_args(argv)
    if args.single_file and args.task:
        sys.exit(f"error: the ready tasks need the package; use plain `trueloop init {args.folder} --task {args.task}`")
    if not (TEMPLATE / "standalone.py").is_file():
        sys.exit(
            "error: a project's own copy of trueloop starts no projects; use an installed one, from another folder"
        )
    try:
        write_project(args.folder, single_file() if args.single_file else project_files(args.task, args.editable))
    except OSError as error:
        sys.exit(f"error: {error}")
    flags = ' ARGS="--data FILE"' if args.task else ""
    steps = "`accelerate launch train.py`" if args.single_file else f"`make test`, and then `make train{flags}`"
    print(f"{args.folder} is ready. In it, run {steps}.")


def write_project(folder: Path, files: dict[str, bytes]) -> None:
    """All of the files or, if one of them is there already, none."""
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise FileExistsError(f"{folder} already has {', '.join(taken[:3])}; give a new folder")
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def from_template(*names: str) -> dict[str, bytes]:
    return {name: content for each in names for name, content in wheel.files_at(TEMPLATE / each, each).items()}


def single_file() -> dict[str, bytes]:
    files = from_template("standalone.py", "accelerate_config.yaml", "requirements.txt")
    files["train.py"] = files.pop("standalone.py").replace(b"standalone.py", b"train.py")
    return files


def project_files(task: str | None, editable: bool) -> dict[str, bytes]:
    files = from_template("train.py", "accelerate_config.yaml", "requirements.txt")
    requirements = []
    if task:
        files |= from_template("tasks/__init__.py", f"tasks/{task}.py")
        requirements += TASK_PACKAGES[task]
    if editable:  # laid out as a checkout is
        files |= wheel.package_files()
        files |= from_template("tasks", "strategies", "tests/check_device.py", "tests/simulated")
        package = "`trueloop/` is the project's own copy of the plumbing, which you may edit too."
    else:
        name, files[name] = wheel.build()
        requirements.append(f"./{name}")  # never by its bare name, which anyone could take on the package index
        package = f"The plumbing is installed from `{name}`. Commit that file: no package index has it."
    files["requirements.txt"] += "".join(f"{line}\n" for line in requirements).encode()
    texts = {"README.md": readme(task, package), "Makefile": makefile(task), "tests/test_smoke.py": smoke_test(task)}
    texts[".gitignore"] = ".venv/\nruns/\n__pycache__/\n!trueloop-*.whl\n"
    return files | {name: text.encode() for name, text in texts.items()}


def readme(task: str | None, package: str) -> str:
    text = (PACKAGE / "cli/readme.txt").read_text(encoding="utf-8")
    place = f"`tasks/{task}.py`" if task else 'its section that is marked "Edit here"'
    return text.format(task=place, package=package, flags=f"--task {task} --data FILE" if task else "--data FILE")


def makefile(task: str | None) -> str:
    text = (TEMPLATE / "Makefile").read_text(encoding="utf-8").split("\n# Targets for work on trueloop itself.")[0]
    return text.replace("train.py $(ARGS)", f"train.py --task {task} $(ARGS)") if task else text


def smoke_test(task: str | None) -> str:
    sample = inspect.getsource(getattr(samples, task or "own"))
    test = (PACKAGE / "cli/smoke_test.txt").read_text(encoding="utf-8")
    test = test.replace('"train.py"', f'"train.py", "--task", "{task}"') if task else test
    return test.replace("SAMPLE\n", re.sub(r"^def \w+", "def write_sample", sample))
