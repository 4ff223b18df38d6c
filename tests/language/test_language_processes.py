"""`classify`, `finetune` and LoRA on two processes, in one launch."""

import pytest
import transformers
from helpers import assert_close, assert_identical, launch_many, run, summary, weights
from task_checks import PLAIN_SGD, write_csv
from tiny_models import WORDS, save_causal, save_chat, save_encoder, turns, write_lines

COMMON = "--steps 4 --batch-size 7 --val-fraction 0.1 --test-fraction 0.1 --trackers none"
PAIRS = [(f"{one} {other}", " ".join(WORDS[: 1 + len(one + other) % 4])) for one in WORDS[:8] for other in WORDS[:5]]


def save_base(folder, dropout=0.0):
    """Its end of a turn has a twin, so that LoRA trains that row too."""
    model = transformers.AutoModelForCausalLM.from_pretrained(save_chat(folder, dropout=dropout))
    model.lm_head.weight.data[-1] = model.lm_head.weight.data[0]
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    table = write_csv(folder / "a.csv", [("prompt", "completion"), *PAIRS])
    chats = write_lines(folder / "a.jsonl", [{"messages": turns(*pair)} for pair in PAIRS])
    kinds = {
        "classify": ("--task classify --text completion --target prompt --split-copies", table, save_encoder),
        "finetune": ("--task finetune", table, save_causal),
        "lora": ("--task finetune --lora 2", chats, save_base),
    }
    runs = []
    for kind, (task, data, save) in kinds.items():
        own = folder / kind
        plain = [task, COMMON, "--data", data, "--model", save(own / "plain"), PLAIN_SGD]
        noisy = [task, COMMON, "--data", data, "--model", save(own / "noisy", dropout=0.1)]
        run(*plain, "--out", own / "one")
        runs += [
            [*plain, "--micro-batch-size 3 --out", own / "ddp"],
            [*plain, "--parallel fsdp --out", own / "fsdp"],
            [*noisy, "--out", own / "unbroken"],
            [*noisy, "--out", own / "broken", "--stop-at 2"],
            [*noisy, "--out", own / "broken"],
            ["--out", own / "fsdp", "--predict", data],
        ]
    launch_many(2, runs)
    return folder


@pytest.fixture(params=["classify", "finetune", "lora"])
def own(request, folder):
    return folder / request.param


def test_two_processes_resume_exactly_and_predict(own):
    assert_identical(own / "unbroken", own / "broken")
    assert (own / "fsdp/predictions.csv").is_file()


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_two_processes_match_one(own, layout):
    assert own.name != "lora" or any("trainable_tokens" in name for name in weights(own / layout))
    for name in ["model", "adapter_model"] if own.name == "lora" else ["model"]:
        assert_close(weights(own / layout, name=name), weights(own / "one", name=name), 1e-4)
    scores = [{k: v for k, v in summary(own / each).items() if "test/" in k} for each in (layout, "one")]
    assert_close(*scores, tolerance=1e-2)
    assert scores[0]["test/count"] == scores[1]["test/count"]
