"""The wheel and a git URL, installed outside the checkout, and the projects that `trueloop init` starts."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from email import message_from_bytes

import pytest
from helpers import ROOT, environment, execute, summary
from packaging.requirements import Requirement

from trueloop.cli import init as project
from trueloop.cli import samples, wheel

SMALL = "--steps 2 --val-fraction 0.05 --test-fraction 0"


def succeed(*command, **options):
    result = execute(command, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


def new_environment(folder):
    """Empty, but able to see torch and the rest where these tests have them."""
    succeed(sys.executable, "-m", "venv", "--without-pip", folder)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "shared.pth").write_text("\n".join(place for place in sys.path if place.endswith("-packages")))
    return folder / "bin"


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """One that has the libraries, and no trueloop."""
    return new_environment(tmp_path_factory.mktemp("bare")) / "python"


def install(folder):
    """The project's .venv, from its requirements and with no index. Returns its Python."""
    python = new_environment(folder / ".venv") / "python"
    options = ["--no-index", "--no-deps", "--no-compile", "--ignore-installed"]
    requirements = (folder / "requirements.txt").read_text().split()
    if ours := [line for line in requirements if "trueloop" in line]:
        succeed(python, "-m", "pip", "install", *options, *ours, cwd=folder)
    for name, module in (("pytest", "pytest"), ("accelerate", "accelerate.commands.accelerate_cli")):
        python.with_name(name).write_text(f'#!/bin/sh\nexec "{python}" -P -m {module} "$@"\n')
        python.with_name(name).chmod(0o755)
    return python


def make(folder, *words):
    return succeed("make", "-s", "--assume-old=.venv/base", *words, cwd=folder, env=environment(PYTHONPATH=""))


def paste_the_readmes_classifier(script):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    above, _, below = re.split(r"^# ==== (?:Edit here|End of the task).*\n", script.read_text(), flags=re.MULTILINE)
    script.write_text(above + example + below)


@pytest.fixture(scope="module")
def own_project(tmp_path_factory):
    """One with a task of its own, which was moved before it was installed."""
    folder = tmp_path_factory.mktemp("own")
    project.init_command([str(folder / "made here")])
    folder = (folder / "made here").rename(folder / "moved")
    paste_the_readmes_classifier(folder / "train.py")
    install(folder)
    return folder


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own, whatever is committed here."""
    folder = tmp_path_factory.mktemp("source") / "trueloop"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "data"))
    for command in ("init -q", "add -A", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    return folder


def contents(file):
    """What a wheel installs, and what it needs."""
    with zipfile.ZipFile(file) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    about = {name.rpartition("/")[2]: files.pop(name) for name in list(files) if ".dist-info/" in name}
    metadata = message_from_bytes(about["METADATA"])
    needs = set(map(Requirement, metadata.get_all("Requires-Dist")))
    return files, needs, metadata["Version"], metadata["Requires-Python"], about["entry_points.txt"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_trains_and_starts_projects(tmp_path, repository, source):
    programs, target = new_environment(tmp_path / "environment"), f"git+{repository.as_uri()}"
    if source == "wheel":
        succeed(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository)
        [target] = tmp_path.glob("*.whl")
        assert contents(target) == contents(io.BytesIO(wheel.build()[1]))
    succeed(
        programs / "python", "-m", "pip", "install", "--ignore-installed", "--no-deps", "--no-build-isolation", target
    )
    probe = "from importlib.util import find_spec; print([find_spec(name) for name in ('train', 'tasks', 'extras')])"
    assert succeed(programs / "python", "-c", probe, cwd=tmp_path).strip() == "[None, None, None]"

    (tmp_path / "tasks.py").write_text("raise SystemExit('the user has a module of this name')")
    flags = f"{samples.tabular(tmp_path)} {SMALL} --schedule onecycle --warmup-steps 0 --out".split()
    if source == "wheel":
        launch = [programs / "python", "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
        succeed(
            *launch, "--main_process_port", "0", "-m", "trueloop", "--strategy", "diloco", *flags, "run", cwd=tmp_path
        )
    else:
        succeed(programs / "trueloop", *flags, "run", cwd=tmp_path)
    assert summary(tmp_path / "run")["processes"] == (2 if source == "wheel" else 1)

    (tmp_path / "alone").mkdir()
    shutil.copy(ROOT / "train.py", tmp_path / "alone")
    succeed(programs / "python", "alone/train.py", *flags, "lone-run", "--parallel", "zero", cwd=tmp_path)
    assert summary(tmp_path / "lone-run")["status"] == "finished"

    task = ["--task", "seq2seq"] if source == "git" else []
    succeed(programs / "trueloop", "init", "mine", *task, cwd=tmp_path)
    assert (tmp_path / "mine/train.py").read_bytes() == (ROOT / "train.py").read_bytes()
    name, content = wheel.build()
    assert (tmp_path / "mine" / name).read_bytes() == content
    install(tmp_path / "mine")
    assert "1 passed" in make(tmp_path / "mine", "test")


def test_a_project_holds_only_the_users_files_and_git_takes_them_all(tmp_path):
    project.init_command([str(tmp_path / "mine")])
    files = {path.relative_to(tmp_path / "mine").as_posix(): path for path in tmp_path.rglob("*") if path.is_file()}
    lines = {name: len(path.read_text().splitlines()) for name, path in files.items() if name.endswith(".py")}
    assert lines.pop("train.py") <= 400 and sum(lines.values()) <= 100
    [ours] = [line for line in files["requirements.txt"].read_text().splitlines() if "trueloop" in line]
    assert ours.startswith("./") and ours.endswith(".whl") and ours[2:] in files

    (tmp_path / ".gitignore").write_text("*.whl\nwheels/\ndist/\n")  # as Python's repositories often have
    succeed("git", "init", "-q", cwd=tmp_path)
    taken = succeed("git", "ls-files", "--others", "--exclude-standard", cwd=tmp_path / "mine")
    assert set(taken.split()) == set(files)


def test_the_make_targets_assume_no_task(own_project):
    assert "1 passed" in make(own_project, "test")
    assert make(own_project, "check-device").startswith("The result is the CPU's")
    make(own_project, "train", "ARGS=--steps 2 --strategy sparta-diloco --out run")  # which imports two others
    assert summary(own_project / "run")["status"] == "finished"


USES = """
import sys, train, trueloop
for flags in ("--steps 4 --stop-at 2", "--steps 4", "--evaluate"):
    train.main([*flags.split(), "--out", "plain"])
trueloop.load("plain")
print(trueloop.__file__)
print([name for name in "text tables images language tasklib".split() if f"trueloop.{name}" in sys.modules])
"""


def test_a_task_of_ones_own_imports_no_reader(own_project):
    *_, package, readers = succeed(own_project / ".venv/bin/python", "-c", USES, cwd=own_project).splitlines()
    assert package.startswith(str(own_project / ".venv")) and readers == "[]"


def test_an_editable_project_runs_its_own_copy(tmp_path):
    project.init_command([str(tmp_path), "--editable"])
    assert "trueloop" not in (tmp_path / "requirements.txt").read_text() and not list(tmp_path.glob("*.whl"))
    install(tmp_path)
    with (tmp_path / "trueloop/messages.py").open("a") as file:
        file.write("print('an edit')\n")
    flags = f"{samples.tabular(tmp_path)} {SMALL} --strategy sparta-diloco --out run"
    assert "an edit" in make(tmp_path, "train", f"ARGS={flags}")
    code = json.loads((tmp_path / "run/config.json").read_text())["code"]
    assert [name for name, entry in code.items() if not entry["shipped"]] == ["trueloop/messages.py"]


@pytest.mark.parametrize(("has_gpu", "has_cpu_build"), [(True, True), (False, True), (False, False)])
def test_make_installs_the_tested_torch(tmp_path, has_gpu, has_cpu_build):
    project.init_command([str(tmp_path)])
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    pip = f"""case "$*" in
        show*) test -f torch;;
        *cpu*) {str(has_cpu_build).lower()} && echo "$3" >> torch;;
        *) test -f torch || echo "$3" >> torch;;
    esac"""
    for name, script in (("pip", pip), ("nvidia-smi", "echo GPU 0" if has_gpu else "false")):
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    succeed("make", ".venv/base", cwd=tmp_path, env=environment(PATH=f"{programs}:{os.environ['PATH']}"))
    tested = re.search(r"TESTED_TORCH := (.*)", (ROOT / "Makefile").read_text())[1]
    assert (tmp_path / "torch").read_text() == f"torch=={tested}{'+cpu' if has_cpu_build and not has_gpu else ''}\n"


@pytest.mark.parametrize("task", project.TASK_PACKAGES)
def test_a_project_has_all_that_its_task_imports(tmp_path, own_project, task):
    project.init_command([str(tmp_path), "--task", task])
    others = {f"{name}.py" for name in project.TASK_PACKAGES} - {f"{task}.py"}
    assert not others & {path.name for path in (tmp_path / "tasks").iterdir()}
    assert f"--task {task}" in (tmp_path / "Makefile").read_text()
    flags = getattr(samples, task)(tmp_path).split()
    offline = ["--help"] if task in ("classify", "finetune") else SMALL.split()  # their models need a download
    succeed(own_project / ".venv/bin/python", "train.py", *flags, *offline, cwd=tmp_path)


def test_a_single_file_needs_only_the_libraries(tmp_path, bare_python):
    project.init_command([str(tmp_path), "--single-file"])
    assert len((tmp_path / "train.py").read_text().splitlines()) <= 300
    assert "No module named 'trueloop" in execute([bare_python, "-c", "import trueloop.cli"], cwd=tmp_path).stderr
    assert "val/loss" in succeed(bare_python, "train.py", "--steps", "2", cwd=tmp_path)


def test_a_single_file_with_a_task_is_refused(tmp_path):
    with pytest.raises(SystemExit, match=r"error: .*use plain `trueloop init"):
        project.init_command([str(tmp_path), "--task", "tabular", "--single-file"])
    assert not list(tmp_path.iterdir())


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "train.py").write_text("mine")
    with pytest.raises(SystemExit, match=r"error: .* already has train\.py"):
        project.init_command([str(tmp_path)])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_lists_of_requirements_agree():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert declared["dependencies"] == (ROOT / "requirements.txt").read_text().split()
    optional = {package for packages in declared["optional-dependencies"].values() for package in packages}
    assert {package for packages in project.TASK_PACKAGES.values() for package in packages} <= optional
