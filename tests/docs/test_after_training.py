"""`trueloop merge`, and the examples that build on the language tasks, by the commands in their docstrings."""

import json
import math
import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import ROOT, curve, run
from task_checks import write_csv
from tiny_models import infer, loaded, save_chat, save_encoder, turns, write_lines

from tasks import finetune
from trueloop.language.merge import merge, merge_command

QUIET = "--trackers none --checkpoint-every 0"


def follow(example, more=""):
    """The example's `trueloop merge` and train.py commands, with `more` flags for train.py."""
    result = None
    source = (ROOT / "examples" / example).read_text()
    for program, arguments in re.findall(r"^    (trueloop merge|python train\.py) (.*)", source, re.MULTILINE):
        if program == "trueloop merge":
            merge_command(arguments.split())
        else:
            words = [ROOT / word if word.startswith("examples/") else word for word in arguments.split()]
            result = run(*words, QUIET, more)
    return result


def names_after(example):
    return runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """With a stopped LoRA run, merged as the example says."""
    folder = tmp_path_factory.mktemp("project")
    save_chat(folder / "base")
    write_lines(folder / "chat.jsonl", [{"messages": turns("Name a synonym for happy.", "good fine")}])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        flags = "--lora 4 --lora-alpha 12 --lora-modules all-linear --lr 2e-2 --steps 99 --stop-at 20 --eval-every 20"
        run(
            "--task finetune --model base --data chat.jsonl --val-data chat.jsonl --test-fraction 0",
            flags,
            "--trackers none --out runs/chat",
        )
        follow("merged_chat.py")
    return folder


@pytest.fixture(autouse=True)
def in_the_project(project, monkeypatch):
    monkeypatch.chdir(project)


def test_the_merged_model_answers_as_the_run_does_and_stops():
    assert names_after("merged_chat.py")["answer"].strip() == "good fine"
    assert infer(finetune, "runs/chat", "Name a synonym for happy.").strip() == "good fine"
    merged, ids = transformers.AutoModelForCausalLM.from_pretrained("models/chat"), torch.arange(20)[None]
    torch.testing.assert_close(merged(ids).logits, loaded(finetune, "runs/chat")[0](ids).logits, rtol=0, atol=1e-4)
    assert len({file.stat().st_mode for file in Path("models/chat").iterdir()}) == 1


def test_a_merge_overwrites_nothing_and_refuses_with_one_line(capsys):
    before = Path("models/chat/model.safetensors").stat()
    for argv, message in [
        ("runs/chat models/chat", "exists"),
        ("base new", "not a run"),
        ("runs/chat new --use final", "yet"),
    ]:
        with pytest.raises(SystemExit, match="1"):
            merge_command(argv.split())
        assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)
    assert Path("models/chat/model.safetensors").stat() == before
    assert not Path("new").exists()


def test_a_merge_needs_the_very_model_and_whole_adapters(tmp_path):
    with pytest.raises(ValueError, match="is not the model that"):
        merge(Path("runs/chat"), tmp_path / "a", model_name="models/chat")
    merge(Path("runs/chat"), tmp_path / "a", model_name=str(shutil.copytree("base", tmp_path / "moved")))
    assert (tmp_path / "a/model.safetensors").read_bytes() == Path("models/chat/model.safetensors").read_bytes()
    file = shutil.copytree("runs/chat", tmp_path / "run") / "best/model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(ValueError, match="damaged"):
        merge(tmp_path / "run", tmp_path / "b")


def test_dpo_prefers_the_chosen_answers():
    prompts = [
        turns(f"{one} {other}") for one in ("a", "the", "bad", "NA", "poor") for other in ("film", "book", "was", "a")
    ]
    write_lines(
        Path("preferences.jsonl"), [{"prompt": each, "chosen": "one two", "rejected": "three"} for each in prompts]
    )
    result = follow("dpo.py", "--lr 1e-2 --steps 12")
    assert curve("runs/dpo", "val/loss")[0] == pytest.approx(math.log(2))
    assert result["test/loss"] < 0.5 and result["test/accuracy"] == 1
    assert Path("models/dpo/model.safetensors").is_file()


def test_the_exported_programs_give_the_models_logits(tmp_path):
    pytest.importorskip("onnxruntime")
    write_csv(Path("reviews.csv"), [("text", "label"), *((f"film {number}", number % 3) for number in range(20))])
    follow("exported.py", f"--model {save_encoder(tmp_path, layers=1)} --steps 1")
    names = names_after("exported_use.py")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("runs/reviews/best")
    expected = model(names["ids"], names["mask"]).logits
    assert expected.shape == (3, len(json.loads(Path("runs/reviews/best/meta.json").read_text())["labels"]))
    torch.testing.assert_close(names["by_torch"], expected)
    torch.testing.assert_close(torch.from_numpy(names["by_onnx"]), expected)
