import json
import random

import pandas as pd
import pytest
import torch
from helpers import curve, run
from loaded import loaded
from task_checks import check_advice, check_resume, check_two_processes, moved, predictions, shown, write_csv

from tasks import seq2seq
from trueloop.language.encoder_decoder import END, PAD, START, EncoderDecoder

TASK = "--task seq2seq --source word --target spelt --width 32 --layers 1 --heads 2 --batch-size 32"


def spell(word):
    return " ".join(letter.upper() * 2 for letter in word)


def make_rows(count, seed=0):
    noise = random.Random(seed)
    words = ["".join(noise.choices("nalu", k=noise.randint(1, 5))) for _ in range(count)]
    return [("word", "spelt"), *((word, spell(word)) for word in words)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("data") / "words.csv", make_rows(300))


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "run"
    return out, run(TASK, "--data", data, "--steps 120 --eval-every 60 --checkpoint-every 0 --out", out)


def test_it_learns_and_evaluate_repeats_the_scores(trained):
    out, result = trained
    assert result["test/exact_match"] > 0.9
    assert run("--evaluate --out", out).items() <= result.items()
    assert "examples" in shown(out)


def test_predictions_keep_the_order_and_every_row(trained, tmp_path):
    words = ["nan", "l", "null", "", "n?", "ua", "a" * 40]
    source = write_csv(tmp_path / "new.csv", [("id", "Word"), *enumerate(words)])
    rows = predictions(moved(trained[0], tmp_path), source, "--batch-size 2")
    assert [row["Word"] for row in rows] == words
    assert [rows[index]["prediction"] for index in (0, 1, 2, 5)] == [spell(words[index]) for index in (0, 1, 2, 5)]


def test_exact_match_is_the_share_of_right_predictions(trained, tmp_path):
    old = set(make_rows(300)[1:])
    header, *new = (row for row in dict.fromkeys(make_rows(200, seed=1)) if row not in old)
    word, spelt = new[20]
    rows = [header, *new[:20], (word, spelt[:-3]), (word, spelt + " NN"), (word, spelt[:-2] + "XX")]  # three are wrong
    source = write_csv(tmp_path / "new.csv", rows)
    right = sum(row["prediction"] == row["spelt"] for row in predictions(trained[0], source))
    scores = run("--evaluate --out", trained[0], "--data", source)
    assert 15 <= right <= 20
    assert scores["test/exact_match"] == pytest.approx(right / 23)
    assert scores["test/count"] == sum(len(target.split()) + 1 for _, target in rows[1:])


def test_infer_takes_a_text_or_many_and_answers_as_predict_does(trained, tmp_path):
    words = ["nan", "", "null", "lanu"]
    rows = predictions(trained[0], write_csv(tmp_path / "new.csv", [("id", "word"), *enumerate(words)]))
    infer = loaded(seq2seq, trained[0])
    assert infer(words) == infer(pd.Series(words)) == [row["prediction"] for row in rows]
    assert (infer("nan"), infer([])) == (spell("nan"), [])


def test_trained_words_are_not_scored_again(trained, tmp_path):
    source = write_csv(tmp_path / "grown.csv", [*make_rows(300), ("lllllu", "LL")])
    held_out = trained[1]["val/count"] + trained[1]["test/count"]
    assert run("--evaluate --out", trained[0], "--data", source)["test/count"] == held_out + 2


def test_a_warm_start_keeps_the_vocabulary_or_is_refused(trained, tmp_path):
    later = write_csv(
        tmp_path / "later.csv", [("word", "spelt"), *((word, spell(word)) for word in ("nnnnun", "uuuuun"))]
    )
    val = write_csv(tmp_path / "val.csv", [("word", "spelt"), ("llllau", spell("llllau"))])
    flags = [TASK, "--steps 1 --test-fraction 0 --trackers none --init-from", trained[0], "--val-data", val, "--data"]
    run(*flags, later, "--out", tmp_path / "run")
    before = run("--evaluate --out", trained[0], "--data", val)["test/loss"]
    assert curve(tmp_path / "run", "val/loss")[0] == pytest.approx(before)
    with pytest.raises(ValueError, match=r"--init-from .* another --heads; set --heads 2"):
        run(*flags, later, "--heads 4 --out", tmp_path / "heads")
    with pytest.raises(ValueError, match="vocabulary of --init-from lacks many tokens of 'word'"):
        run(*flags, write_csv(tmp_path / "other.csv", [("word", "spelt"), ("xyz", "NN")]), "--out", tmp_path / "other")


def test_the_vocabulary_comes_from_training_rows_only(data, tmp_path, capsys):
    val = write_csv(tmp_path / "val.csv", [("word", "spelt"), ("z", "ZZ")])
    run(TASK, "--data", data, "--val-data", val, "--steps 1 --out", tmp_path / "run")
    meta = json.loads((tmp_path / "run/best/meta.json").read_text())
    assert (meta["source"]["unit"], meta["source"]["tokens"][4:]) == ("characters", ["a", "l", "n", "u"])
    assert (meta["target"]["unit"], meta["target"]["tokens"][4:]) == ("words", ["AA", "LL", "NN", "UU"])
    assert "1 token outside the vocabulary" in capsys.readouterr().out


def test_a_later_file_is_read_in_the_code_page_of_the_training_file(tmp_path):
    words = "жил старик со своею старухой у самого синего моря".split()  # noqa: RUF001, SIM905
    (tmp_path / "a.csv").write_text("word,spelt\n" + "".join(f"{word},{word}\n" for word in words * 9), "cp1251")
    (tmp_path / "new.csv").write_text("word\nя\n", "cp1251")
    run(TASK, "--data", tmp_path / "a.csv", "--steps 1 --out", tmp_path / "run")
    assert predictions(tmp_path / "run", tmp_path / "new.csv")[0]["word"] == "я"


def test_padding_and_the_cache_change_nothing():
    torch.manual_seed(0)
    model = EncoderDecoder(9, 9, width=16, layers=2, heads=2, dropout=0).eval()
    model.head.bias.data[END] += 0.5  # so that rows end at different times
    rows = [[*torch.randint(4, 9, (length,)).tolist(), END] for length in range(12)]
    together = model.generate(torch.tensor([row + [PAD] * (12 - len(row)) for row in rows]), max_tokens=6)
    assert len({int((output != PAD).sum()) for output in together}) > 1
    for row, output in zip(rows, together.tolist(), strict=True):
        alone = [START]
        while len(alone) <= 6 and alone[-1] != END:
            alone.append(END + int(model(torch.tensor([row]), torch.tensor([alone]))[-1, END:].argmax()))
        assert [token for token in output if token != PAD] == alone[1:]


def test_resume_is_exact(data, tmp_path):
    check_resume(
        [TASK, "--data", data, "--epochs 2 --dropout 0.1 --trackers none --checkpoint-every 8"], tmp_path, stop_at=11
    )


def test_two_processes(data, tmp_path):
    check_two_processes([TASK, "--data", data, "--steps 4 --eval-every 0"], ["--dropout 0.1"], tmp_path, data)


@pytest.mark.parametrize(
    ("flags", "message", "advised"),
    [
        ("--max-tokens 4", r"words.csv, line \d+: 'word' has 5 characters.*--max-tokens", "--max-tokens 5"),
        ("--target spelled", "did you mean 'spelt'", "--target spelt"),
        ("--heads 5", "multiple of --heads", "--heads 5 --width 20"),
        ("--label-smoothing 1", "--label-smoothing", "--label-smoothing 0"),
    ],
)
def test_refusals(data, tmp_path, flags, message, advised):
    check_advice([TASK, "--data", data, "--out", tmp_path / "run"], flags, message, advised)


def test_bf16(data, tmp_path):
    result = run(TASK, "--data", data, "--mixed-precision bf16 --steps 4 --eval-every 0 --out", tmp_path)
    assert result["train/skipped"] == 0
    assert len(predictions(tmp_path, data, "--mixed-precision bf16 --batch-size 300")) == 300
