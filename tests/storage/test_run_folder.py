"""A run writes and deletes only what is its own, and notices what was damaged."""

import json
import os
import random
import shutil
import stat

import pytest
from helpers import assert_close, assert_identical, checkpoints, history, run, scripted, summary, toy, weights

from trueloop import RunFolder
from trueloop.base import run_files as run_folder


def files_of(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file() and path.name != ".lock"}


def flip(path, place=None):
    data = bytearray(path.read_bytes())
    data[len(data) - 9 if place is None else place] ^= 1
    path.write_bytes(data)


USERS_FILES = ["config.json", "history.csv", "summary.json", "model.txt", "train.log", "final/a", "previews/a.png"]
USERS_FILES += ["tensorboard/events", "checkpoints/step-00000001/a"]


@pytest.mark.parametrize("name", USERS_FILES)
@pytest.mark.parametrize("flags", ["", "--restart"])
def test_a_folder_in_which_a_users_file_would_be_lost_is_refused(tmp_path, name, flags):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"model_type": "bert"}')
    before = files_of(tmp_path)
    with pytest.raises(ValueError, match=f"would overwrite .*{name.split('/')[0]}.*give another --out"):
        run(*toy(tmp_path, flags))
    assert files_of(tmp_path) == before
    assert run(*toy(tmp_path / "another", flags))["status"] == "finished"


def test_only_our_own_drafts_are_cleared(tmp_path):
    mine = [tmp_path / name for name in (".paper.draft/text", ".notes.1.draft", "thesis/.a.2.draft")]
    run(*toy(tmp_path, "--stop-at 2"))
    ours = [tmp_path / name for name in (".config.json.12.draft", "best/.model.safetensors.3.draft")]
    for path in mine + ours:
        path.parent.mkdir(exist_ok=True)
        path.write_text("text")
    run(*toy(tmp_path))
    assert [path.exists() for path in mine + ours] == [True] * 3 + [False] * 2


def test_which_files_are_the_runs_own(tmp_path):
    names = [
        "config.json",
        "best/model.safetensors",
        "checkpoints/step-00000001/x",
        "predictions.csv",
        "../config.json",
    ]
    assert [run_folder.is_own(tmp_path, tmp_path / name) for name in names] == [True] * 3 + [False] * 2


def test_checkpoints_may_be_a_link_to_another_place(tmp_path):
    out, scratch = tmp_path / "run", tmp_path / "scratch"
    out.mkdir()
    scratch.mkdir()
    (out / "checkpoints").symlink_to(scratch)
    flags = toy(out, "--steps 6 --checkpoint-every 1 --keep 1")
    run(*flags, "--stop-at 3")
    run(*flags)
    assert [path.name for path in scratch.iterdir()] == ["step-00000006"]
    run(*flags, "--restart")
    assert checkpoints(out) == checkpoints(out / "old-1") == [6]
    assert_identical(out, out / "old-1")


def test_a_kill_while_an_old_checkpoint_is_removed_leaves_no_half_of_it(tmp_path, monkeypatch):
    def die_half_way(folder):
        next(folder.glob("*.distcp")).unlink()
        raise RuntimeError("killed")

    flags = toy(tmp_path, "--steps 6 --checkpoint-every 2 --keep 1")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="killed"):
        patch.setattr(run_folder.shutil, "rmtree", die_half_way)
        run(*flags)
    assert checkpoints(tmp_path) == [4]
    run(*flags)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000006"]


def test_all_files_have_the_umasks_mode(tmp_path):
    before = os.umask(0o027)
    run(*toy(tmp_path))
    os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in files_of(tmp_path)} == {0o640}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    run(*toy(folder / "unbroken"))
    run(*toy(folder / "stopped", "--checkpoint-every 2 --stop-at 4"))
    return folder


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp", "checksums.json"])
@pytest.mark.parametrize("seed", range(3))
def test_a_flipped_bit_in_a_checkpoint_is_named_and_changes_nothing(tmp_path, stopped, name, seed):
    out = shutil.copytree(stopped / "stopped", tmp_path / "run")
    path = out / "checkpoints/step-00000004" / name
    flip(path, random.Random(seed).randrange(path.stat().st_size))
    [warning] = run(*toy(out))["warnings"]
    assert "step-00000004 is damaged" in warning
    assert_identical(out, stopped / "unbroken")


def test_a_checkpoint_without_checksums_loads_or_is_passed_over(tmp_path, stopped):
    for place in (None, 2, 40):
        out = shutil.copytree(stopped / "stopped", tmp_path / str(place))
        (out / "checkpoints/step-00000004/checksums.json").unlink()
        if place:
            flip(out / "checkpoints/step-00000004/.metadata", place)
        assert bool(run(*toy(out))["warnings"]) == bool(place)
        assert_identical(out, stopped / "unbroken")


def test_with_all_checkpoints_damaged_either_advice_works(tmp_path):
    run(*toy(tmp_path / "run", "--stop-at 4"))
    flip(tmp_path / "run/checkpoints/step-00000004/__0_0.distcp")
    with pytest.raises(ValueError, match="--init-from it, to a new --out, or --restart"):
        run(*toy(tmp_path / "run"))
    assert run(*toy(tmp_path / "new", "--init-from", tmp_path / "run"))["status"] == "finished"
    assert run(*toy(tmp_path / "run", "--restart"))["status"] == "finished"


def test_a_damaged_meta_is_named_and_its_copy_is_used(tmp_path, stopped, capsys):
    out = shutil.copytree(stopped / "unbroken", tmp_path / "run")
    flip(out / "best/meta.json")
    assert run("--evaluate --out", out)["val/loss"] == summary(out)["val/loss"]
    assert "best/meta.json is damaged" in capsys.readouterr().out
    run(*toy(tmp_path / "next", "--init-from", out))
    assert (tmp_path / "next/best/meta.json").read_text() == (stopped / "unbroken/best/meta.json").read_text()


def test_damaged_weights_are_named_and_the_advice_works(tmp_path, stopped):
    out, name = shutil.copytree(stopped / "unbroken", tmp_path / "run"), "model.safetensors"
    flip(out / "best" / name)
    for flags in (["--evaluate --out", out], toy(tmp_path / "next", "--init-from", out)):
        with pytest.raises(ValueError, match=f"best/{name} does not match its checksum; --use other weights"):
            run(*flags)
    assert run("--evaluate --use final --out", out)["val/loss"] == summary(out)["val/loss"]
    (out / "best/checksums.json").unlink()
    assert run("--evaluate --out", out)["val/loss"] > 0


def test_damaged_best_weights_give_way_to_later_ones(tmp_path, stopped):
    out = shutil.copytree(stopped / "stopped", tmp_path / "run")
    flip(out / "best/model.safetensors")
    [warning] = run(*toy(out))["warnings"]
    assert "best is damaged" in warning
    assert_identical(out, stopped / "unbroken")


def test_a_task_may_export_over_the_weights(tmp_path):
    body = "def export(model, folder, cfg, meta): (folder / 'meta.json').write_text('{\"exported\": 1}')"
    (tmp_path / "task.py").write_text(f"from toy_task import *\n{body}")
    result = run("--task", tmp_path / "task.py", "--out", tmp_path)
    assert run("--evaluate --out", tmp_path)["val/loss"] == result["val/loss"]


@pytest.mark.parametrize("stop", ["", "--stop-at 3"])
def test_a_kill_just_before_the_summary_is_made_good_by_the_same_command(tmp_path, stopped, monkeypatch, stop):
    if stop:
        run(*toy(tmp_path, "--checkpoint-every 0", stop))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunFolder, "finish", lambda *_: 1 / 0)
        run(*toy(tmp_path, "--checkpoint-every 0"))
    assert (tmp_path / "final").exists() and not (tmp_path / "summary.json").exists()
    run(*toy(tmp_path, "--checkpoint-every 0"))
    assert_identical(tmp_path, stopped / "unbroken")


@pytest.mark.parametrize("damaged", [False, True])
def test_a_finished_history_is_never_cut(tmp_path, damaged):
    flags = toy(tmp_path / "run", "" if damaged else "--checkpoint-every 0")
    run(*flags, "--stop-at 3")
    run(*flags)
    if damaged:
        flip(tmp_path / "run/checkpoints/step-00000007/__0_0.distcp")
    before = history(tmp_path / "run")
    with pytest.raises(ValueError, match=r"no checkpoint to extend.*--init-from it"):
        run(*flags, "--steps 9")
    assert history(tmp_path / "run") == before and summary(tmp_path / "run")["status"] == "finished"
    assert run(*toy(tmp_path / "new", "--init-from", tmp_path / "run"))["status"] == "finished"


def test_a_resume_without_probes_ends_as_an_unbroken_run_without_them(tmp_path):
    run(*toy(tmp_path, "--stop-at 2"))
    result = run(*toy(tmp_path, "--eval-every 0"))
    assert_close(weights(tmp_path, "best"), weights(tmp_path), 0)
    assert result["best_step"] == 7


def test_an_empty_config_json_is_named(tmp_path):
    run(*toy(tmp_path, "--stop-at 2"))
    (tmp_path / "config.json").write_text("")
    (tmp_path / "source/config-copy.json").unlink()  # which would stand in
    for flags in (toy(tmp_path), ["--evaluate --out", tmp_path]):
        with pytest.raises(ValueError, match=r"config\.json is damaged"):
            run(*flags)


def test_restart_sets_the_old_run_aside_but_not_when_the_launcher_repeats_it(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    first = run(*toy(tmp_path))
    with pytest.raises(ValueError, match="begin anew with --restart"):
        run(*toy(tmp_path, "--lr 0.01"))
    run(*toy(tmp_path, "--lr 0.01 --restart --stop-at 2"))
    assert checkpoints(tmp_path) == [2] and (tmp_path / "notes.txt").exists()
    assert run("--evaluate --out", tmp_path / "old-1")["val/loss"] == first["val/loss"]
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    run(*toy(tmp_path, "--lr 0.01 --restart"))
    assert checkpoints(tmp_path) == [2, 7] and not (tmp_path / "old-2").exists()


def test_a_stale_stop_file_is_named(tmp_path, capsys):
    (tmp_path / "STOP").touch()
    assert run(*toy(tmp_path))["status"] == "stopped"
    assert f"there is a file {tmp_path / 'STOP'}" in capsys.readouterr().out


def test_a_run_that_followed_its_score_the_wrong_way_chooses_anew(tmp_path):
    flags = [*scripted(tmp_path, [9, 8, 1, 2, 3]), "--out", tmp_path / "run", "--steps 4 --monitor error"]
    run(*flags, "--stop-at 1")
    config = json.loads((tmp_path / "run/config.json").read_text())
    (tmp_path / "run/config.json").write_text(json.dumps(config | {"direction": "max"}))
    result = run(*flags)
    assert result["best_step"] == 2 and "the wrong way" in result["warnings"][0]
