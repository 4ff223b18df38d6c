import json
import math
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from helpers import assert_close, curve, run, weights
from task_checks import check_advice, check_resume, moved, predictions, shown, write_csv
from tiny_models import VOCABULARY, infer, save_causal, save_encoder

from tasks import finetune
from trueloop.language import corpus

TASK = "--task finetune --val-fraction 0.1 --test-fraction 0.1 --split-copies --trackers none"
ANSWERS = {"good film": "one two", "the book was bad": "three", "NA": "four four one"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    save_causal(folder / "model")
    (folder / "story.txt").write_text("the film was good\na book was poor\n" * 50)
    lines = [json.dumps({"prompt": prompt, "completion": answer}) for prompt, answer in ANSWERS.items()]
    (folder / "pairs.jsonl").write_text("\n".join(lines * 20))
    return folder


def flags_for(folder, data):
    return [TASK, "--model", folder / "model", "--data", folder / data]


@pytest.fixture(scope="module")
def on_text(folder):
    out = folder / "on-text"
    return out, run(
        *flags_for(folder, "story.txt"), "--trackers tensorboard --context 15 --lr 1e-2 --steps 40 --out", out
    )


@pytest.fixture(scope="module")
def on_pairs(folder):
    """A run whose --model folder is gone afterwards."""
    out, model = folder / "on-pairs", save_causal(folder / "passing")
    result = run(*flags_for(folder, "pairs.jsonl"), "--model", model, "--lr 1e-2 --steps 80 --out", out)
    shutil.rmtree(model)
    return out, result


def test_it_improves_on_held_out_text(on_text):
    out, result = on_text
    assert result["val/loss"] < 0.5 * curve(out, "val/loss")[0]
    assert result["test/perplexity"] == pytest.approx(math.exp(result["test/loss"]))
    assert run("--evaluate --out", out).items() <= result.items()
    assert "sample" in shown(out)


def test_each_token_of_a_text_is_a_target_once(on_text, tmp_path):
    (tmp_path / "new.txt").write_text("one two three\n" * 5000, encoding="utf-16")  # longer than a piece
    assert run("--evaluate --batch-size 256 --out", on_text[0], "--data", tmp_path / "new.txt")["test/count"] == 14_999


def test_a_prompt_is_continued(on_text, tmp_path, capsys):
    run("--out", on_text[0], "--new-tokens 3 --predict", Path("the film was"))  # a Path stays one word
    assert capsys.readouterr().out == "the film was good a book\n"
    (tmp_path / "prompts.txt").write_text("a book\n\nthe film was good a\n")
    rows = predictions(on_text[0], tmp_path / "prompts.txt", "--new-tokens 2")
    assert [row["prompt"] for row in rows] == ["a book", "", "the film was good a"]
    assert (rows[0]["prediction"], rows[2]["prediction"]) == (" was poor", " book was")
    with pytest.raises(OSError, match=r"did you mean 'prompts\.txt'"):
        run("--out", on_text[0], "--predict", tmp_path / "promts.txt")


def test_a_prediction_prints_no_escape_codes(on_text, capsys):
    run("--out", on_text[0], "--new-tokens 1 --predict", Path("\x1b]0;title\x07 the film was"))
    assert capsys.readouterr().out == "?]0;title? the film was good\n"


def test_prompts_are_read_in_the_code_page_of_the_training_text(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.txt").write_text("Жил старик у самого синего моря и ловил неводом рыбу\n" * 9, "cp1251")  # noqa: RUF001
    (tmp_path / "prompts.txt").write_text("item 12: я", "cp1251")
    run(*flags_for(folder, tmp_path / "a.txt"), "--steps 1 --out", tmp_path / "run")
    assert predictions(tmp_path / "run", "~/prompts.txt")[0]["prompt"] == "item 12: я"


def test_the_loss_is_that_of_from_pretrained_on_completions_only(on_pairs, tmp_path):
    pairs = [("good film", "three one"), ("a", "two"), ("the book was a poor film", "one one one")]
    source = write_csv(tmp_path / "new.csv", [("prompt", "completion"), *pairs])
    scores = run("--evaluate --out", on_pairs[0], "--data", source)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(on_pairs[0] / "best", output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(on_pairs[0] / "best")
    assert not any(report.values())
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_close(model.state_dict(), weights(on_pairs[0], "best"), 0)
    total = 0
    for prompt, completion in pairs:
        before, after = tokenizer.encode(prompt), tokenizer.encode(f"{completion} [END]")
        labels = torch.tensor([[-100] * len(before) + after])
        total += model(torch.tensor([before + after]), labels=labels).loss.item() * len(after)
    assert (scores["test/count"], scores["test/loss"]) == (9, pytest.approx(total / 9, rel=1e-5))


def test_predictions_end_where_the_completions_do(on_pairs, tmp_path, capsys):
    source = write_csv(tmp_path / "new.csv", [("id", "Prompt"), *enumerate([*ANSWERS, "a " * 200])])
    rows = predictions(moved(on_pairs[0], tmp_path), source)
    assert [row["prediction"].strip() for row in rows[:3]] == list(ANSWERS.values())
    assert infer(finetune, on_pairs[0], pd.read_csv(source, dtype=str, na_filter=False)) == [
        row["prediction"] for row in rows
    ]
    assert "kept the last 32 tokens of 1 long prompt" in capsys.readouterr().out


def test_a_long_pair_keeps_the_end_of_its_prompt_and_the_start_of_its_completion():
    prompts, completions = [list(range(10, 30)), [10], list(range(10, 30))], [[1, 2], [1] * 20, list(range(1, 9))]
    inputs, targets = corpus.pairs(prompts, completions, 6, "train").__getitems__([0, 1, 2])
    assert inputs.tolist() == [[25, 26, 27, 28, 29, 1], [10, 1, 1, 1, 1, 1], [27, 28, 29, 1, 2, 3]]
    assert targets.clamp(min=0).tolist() == [[0, 0, 0, 0, 1, 2], [1] * 6, [0, 0, 1, 2, 3, 4]]


def test_documents_in_a_table_are_joined_by_the_end_token(folder, tmp_path):
    source = write_csv(tmp_path / "notes.csv", [("id", "body"), *enumerate(["one two three"] * 10)])
    result = run(*flags_for(folder, source), "--text body --epochs 1 --out", tmp_path / "run")
    assert result["train/count"] == 8 * 4 - 1
    assert json.loads((tmp_path / "run/best/meta.json").read_text())["model"]["end_token"] == VOCABULARY["[END]"]


def test_an_edited_validation_file_stops_a_resume(folder, tmp_path):
    flags = [
        *flags_for(folder, "story.txt"),
        "--val-fraction 0 --val-data",
        tmp_path / "val.txt",
        "--out",
        tmp_path / "run",
    ]
    (tmp_path / "val.txt").write_text("one two three")
    run(*flags, "--stop-at 1")
    (tmp_path / "val.txt").write_text("one two four")
    with pytest.raises(ValueError, match="data"):
        run(*flags)


def test_resume_is_exact(folder, tmp_path):
    model = save_causal(tmp_path / "model", dropout=0.1)
    check_resume([*flags_for(folder, "story.txt"), "--model", model, "--context 32 --epochs 2"], tmp_path, stop_at=4)


def test_a_warm_start_begins_as_the_earlier_model_even_if_its_base_is_gone(on_pairs, folder, tmp_path):
    later = write_csv(tmp_path / "later.csv", [("q", "a"), ("a film", "two")])
    new = write_csv(tmp_path / "new.csv", [("q", "a", "prompt", "completion"), ("good book", "one") * 2])
    flags = ["--task finetune --prompt q --completion a --test-fraction 0 --steps 1 --trackers none --data", later]
    flags += ["--val-data", new, "--init-from", on_pairs[0], "--out", tmp_path / "run", "--model", folder / "passing"]
    for wrong in ("--model other", "--lora 2", "--separator :"):
        with pytest.raises(ValueError, match=f"--init-from .* another {wrong.split()[0]}"):
            run(*flags, wrong)
    run(*flags)
    before = run("--evaluate --out", on_pairs[0], "--data", new)["test/loss"]
    assert curve(tmp_path / "run", "val/loss")[0] == pytest.approx(before, rel=1e-5)
    metas = [json.loads((out / "best/meta.json").read_text()) for out in (on_pairs[0], tmp_path / "run")]
    assert metas[0]["digest"] != metas[1]["digest"] and metas[1]["trained"][:-1] == metas[0]["trained"]
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "run/best")) == len(VOCABULARY)


def test_an_encoder_is_refused(folder, tmp_path):
    with pytest.raises(ValueError, match="not a causal language model"):
        run(*flags_for(folder, "story.txt"), "--model", save_encoder(tmp_path / "model"), "--out", tmp_path / "run")


@pytest.mark.parametrize(
    ("data", "flags", "message", "advised"),
    [
        ("story.txt", "--context 97", "--context must be from 2 to 96", "--context 96"),
        ("story.txt", "--separator :", "--separator needs", ""),
        ("story.txt", "--delimiter tab", "--delimiter is for tables", "--delimiter tab --text 1"),
        ("pairs.jsonl", "--prompt promt", "did you mean 'prompt'", "--prompt prompt"),
        ("pairs.jsonl", "--text prompt --completion completion", "not both", "--text prompt"),
    ],
)
def test_refusals(folder, tmp_path, data, flags, message, advised):
    check_advice([*flags_for(folder, data), "--out", tmp_path / "run"], flags, message, advised)
