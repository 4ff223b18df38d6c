"""`finetune` on conversations, and with --lora."""

import json
from pathlib import Path

import datasets
import pandas as pd
import peft
import pytest
import torch
import transformers
from helpers import curve, run, weights
from task_checks import check_advice, check_resume, predictions, write_csv
from tiny_models import CHAT_TEMPLATE, infer, loaded, new_cfg, save_bytewise, save_causal, save_chat, turns, write_lines

from tasks import finetune
from trueloop.language import lora, pretrained
from trueloop.language.merge import merge

TASK = "--task finetune --val-fraction 0.1 --test-fraction 0.1 --split-copies --trackers none"
ANSWERS = {"good film": "one two", "the book was bad": "three", "poor": "four four one"}
OPENING = "[CLS] the film was fine [TURN] "


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_chat(folder / "model")
    write_lines(folder / "chat.jsonl", [{"messages": turns(*pair)} for pair in ANSWERS.items()] * 20)
    return folder


def flags_for(folder):
    return [TASK, "--model", folder / "model", "--data", folder / "chat.jsonl"]


def rows_of(data, model, **changes):
    """Each training row as text, with the tokens that carry loss in <>."""
    splits, meta = finetune.load_data(new_cfg(finetune, data=data, model=model, **changes))
    word = pretrained.load_tokenizer(meta["model"]).id_to_token
    rows = []
    for row in range(len(splits["train"])):
        [inputs], [targets] = (side.tolist() for side in splits["train"].__getitems__([row]))
        later = zip([*inputs[1:], 0], targets, strict=True)
        rows.append(" ".join([word(inputs[0]), *(word(read) if t < 0 else f"<{word(t)}>" for read, t in later)]))
    return rows


def test_the_loss_covers_every_answer_with_its_end_and_nothing_else(folder, tmp_path, capsys):
    system = {"role": "system", "content": "book"}
    chats = [turns("good", "one two", "bad", "three", "poor"), turns("a"), [system, *turns("good", "good")]]
    data = write_lines(tmp_path / "a.jsonl", [{"messages": messages} for messages in chats])
    assert rows_of(data, folder / "model") == [
        OPENING + "[USER] good [TURN] NA [BOT] <one> <two> <[TURN]> NA [USER] bad [TURN] NA [BOT] <three> <[TURN]>",
        "[CLS] book [TURN] NA [USER] good [TURN] NA [BOT] <good> <[TURN]>",
    ]


def test_every_form_of_a_conversation_gives_the_same_row(folder, tmp_path):
    messages = turns("good film", "one")
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    forms = [
        {"messages": messages, "prompt": "a", "text": "a"},
        {"Messages": parts},
        {"conversations": [{"from": "human", "value": "good film"}, {"from": "gpt", "value": "one"}]},
        {"instruction": "good", "input": "film", "output": "one", "text": "a"},
        {"instruction": "good film", "input": None, "output": "one"},
        {"instruction": "good film", "output": "one"},
    ]
    files = [write_lines(tmp_path / f"{number}.jsonl", [form]) for number, form in enumerate(forms)]
    files.append(write_csv(tmp_path / "a.csv", [("id", "messages"), (1, json.dumps(messages))]))
    datasets.Dataset.from_list([{"messages": messages}]).to_parquet(tmp_path / "a.parquet")
    expected = [OPENING + "[USER] good film [TURN] NA [BOT] <one> <[TURN]>"]
    for file in [*files, tmp_path / "a.parquet"]:
        assert rows_of(file, folder / "model") == expected
    assert rows_of(files[3], folder / "model", run_format=1) == ["a <[END]>"]
    other = write_lines(tmp_path / "other.jsonl", [{"dialog": messages}])
    with pytest.raises(ValueError, match="--messages"):
        rows_of(other, folder / "model")
    assert rows_of(other, folder / "model", messages="dialog") == expected


EACH_TURN = "{% for m in messages %}{{ '[USER]' if m.role == 'user' else '[BOT]' }} "
ASKING = "{% endfor %}{{ '[BOT] ' if add_generation_prompt }}"
TEMPLATES = {
    "rewrites earlier answers": (
        EACH_TURN + "{{ 'NA ' if loop.last and m.role != 'user' }}{{ m.content }} [TURN] " + ASKING,
        [
            "[USER] a [TURN] [BOT] <NA> <one> <[TURN]>",
            "[USER] a [TURN] [BOT] one [TURN] [USER] bad [TURN] [BOT] <NA> <two> <[TURN]>",
        ],
    ),
    "has no token to end a turn": (
        EACH_TURN + "{{ m.content }} " + ASKING,
        ["[USER] a [BOT] <one> <[END]>", "[USER] a [BOT] one [USER] bad [BOT] <two> <[END]>"],
    ),
    "prints the date": (
        "{{ 'good ' if strftime_now('%Y') == '2025' }}" + EACH_TURN + "{{ m.content }} [END] " + ASKING,
        ["good [USER] a [END] [BOT] <one> <[END]> [USER] bad [END] [BOT] <two> <[END]>"],
    ),
    "is missing": (None, ["[UNK] a [UNK] <one> <[END]> [UNK] bad [UNK] <two> <[END]>"]),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_template_that(kind, tmp_path):
    template, expected = TEMPLATES[kind]
    data = write_lines(tmp_path / "a.jsonl", [{"messages": turns("a", "one", "bad", "two")}])
    assert rows_of(data, save_chat(tmp_path / "model", template)) == expected


def test_a_template_that_would_lose_the_answers_is_refused(folder, tmp_path):
    with pytest.raises(ValueError, match="leaves out an answer"):
        rows_of(folder / "chat.jsonl", save_chat(tmp_path, EACH_TURN + "{{ m.content[0].text }} [TURN] " + ASKING))


def test_a_long_conversation_keeps_its_first_answer(folder, tmp_path):
    chats = [turns("a " * 50 + "good", "one"), turns("a", "one", "bad", "two " * 50)]
    data = write_lines(tmp_path / "a.jsonl", [{"messages": messages} for messages in chats])
    cut_at_start, cut_at_end = rows_of(data, folder / "model", context=20)
    assert cut_at_start == "a " * 15 + "good [TURN] NA [BOT] <one> <[TURN]>"
    assert cut_at_end == OPENING + "[USER] a [TURN] NA [BOT] <one> <[TURN]> NA [USER] bad [TURN] NA [BOT] <two> <two>"


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([{"role": "user"}], "line 2: each message needs a role and a content"),
        ([{"role": "robot", "content": "a"}], "line 2: the role 'robot' is unknown"),
        ([{"role": "user", "content": [{"type": "image"}]}], "line 2: .* other than text"),
        (turns("bad", "one"), r"line 2: the model's chat template refuses this \(no bad words"),
    ],
)
def test_a_faulty_conversation_is_named(tmp_path, messages, message):
    template = "{{ raise_exception('no bad words') if messages[0].content == 'bad' }}" + CHAT_TEMPLATE
    data = write_lines(tmp_path / "a.jsonl", [{"messages": turns("a", "one")}, {"messages": messages}])
    with pytest.raises(ValueError, match=message):
        rows_of(data, save_chat(tmp_path / "model", template))


@pytest.fixture(scope="module")
def adapted(folder):
    out = folder / "adapted"
    return out, run(*flags_for(folder), "--lora 4 --lora-modules all-linear --lr 2e-2 --steps 40 --out", out)


def stripped(texts):
    return [text.strip() for text in texts]


def test_infer_takes_texts_conversations_and_rows(adapted):
    model, cfg, meta = loaded(finetune, adapted[0])
    frame = pd.DataFrame({"id": range(3), "Messages": [turns(asked, "NA") for asked in ANSWERS]})
    for many in (list(ANSWERS), pd.Series(list(ANSWERS)), list(map(turns, ANSWERS)), frame, frame.to_dict("records")):
        assert stripped(finetune.infer(model, many, cfg, meta)) == list(ANSWERS.values())
    for one in ("poor", turns("poor"), {"messages": turns("poor")}, {"instruction": "poor"}):
        assert finetune.infer(model, one, cfg, meta).strip() == "four four one"
    assert finetune.infer(model, [], cfg, meta) == []


def test_predictions_use_the_template_and_stop_at_the_end_of_the_turn(adapted, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("\n".join(ANSWERS))
    sources = [
        tmp_path / "a.txt",
        write_lines(tmp_path / "a.jsonl", [{"messages": turns(asked)} for asked in ANSWERS]),
        write_lines(tmp_path / "b.jsonl", [{"messages": turns(asked, "NA")} for asked in ANSWERS]),
        write_lines(tmp_path / "c.jsonl", [{"instruction": asked} for asked in ANSWERS]),
        write_lines(tmp_path / "d.jsonl", [{"prompt": asked} for asked in ANSWERS]),
    ]
    model, cfg, meta = loaded(finetune, adapted[0])
    for cfg.predict in map(str, sources):
        assert stripped(finetune.answer(model, finetune.prompts.read(cfg, meta), cfg, meta)) == list(ANSWERS.values())
    assert stripped(row["prediction"] for row in predictions(adapted[0], sources[1])) == list(ANSWERS.values())
    capsys.readouterr()
    run("--out", adapted[0], "--predict", Path("good film"))
    assert capsys.readouterr().out.strip() == "one two"


def test_peft_opens_the_best_adapter_and_finds_the_same_loss(folder, adapted, tmp_path):
    out, result = adapted
    assert run("--evaluate --out", out).items() <= result.items()
    alpaca = write_lines(tmp_path / "a.jsonl", [{"instruction": "good film", "output": "one three"}])
    scores = run("--evaluate --out", out, "--data", alpaca)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    model = peft.PeftModel.from_pretrained(base, out / "best")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "best")
    prompt = tokenizer.apply_chat_template(turns("good film"), add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode("one three [TURN]")
    loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
    assert (scores["test/count"], scores["test/loss"]) == (3, pytest.approx(loss.item(), rel=1e-4))


def test_the_run_folder_holds_the_adapters_alone(adapted):
    assert all("lora_" in name for folder in ("best", "final") for name in weights(adapted[0], folder))
    [metadata] = adapted[0].glob("checkpoints/*/.metadata")
    assert b"lora_A" in metadata.read_bytes() and b"embed_tokens" not in metadata.read_bytes()


def test_a_model_with_no_template_is_saved_with_the_plain_one(folder, tmp_path):
    run(*flags_for(folder), "--model", save_causal(tmp_path / "model"), "--steps 1 --out", tmp_path / "run")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/best")
    assert tokenizer.apply_chat_template(turns("a", "one"), tokenize=False) == "User:\na\nAssistant:\none[END]\n"


def test_lora_resumes_exactly(folder, tmp_path):
    model = save_causal(tmp_path / "model", dropout=0.1)
    check_resume([*flags_for(folder), "--model", model, "--lora 2 --steps 6"], tmp_path, stop_at=3)


def test_a_warm_start_begins_as_the_adapted_model_or_is_refused(folder, adapted, tmp_path):
    later = write_lines(tmp_path / "later.jsonl", [{"instruction": "a film", "output": "two"}])
    new = write_lines(tmp_path / "new.jsonl", [{"instruction": "good book", "output": "one two"}])
    flags = ["--task finetune --test-fraction 0 --steps 1 --trackers none --init-from", adapted[0], "--data", later]
    flags += ["--val-data", new, "--model", folder / "model", "--out", tmp_path / "run"]
    for wrong in ("", "--lora 4", "--lora 4 --lora-modules all-linear --lora-alpha 1"):
        with pytest.raises(ValueError, match=r"--init-from .* another --lora"):
            run(*flags, wrong)
    run(*flags, "--lora 4 --lora-modules all-linear")
    before = run("--evaluate --out", adapted[0], "--data", new)["test/loss"]
    assert curve(tmp_path / "run", "val/loss")[0] == pytest.approx(before, rel=1e-5)
    with pytest.raises(ValueError, match=r"only adapters.*trueloop merge"):
        pretrained.describe(str(adapted[0] / "best"))


@pytest.mark.parametrize("tied", [False, True])
def test_lora_learns_an_end_token_that_the_model_never_wrote(tmp_path, tied):
    template = "{% for m in messages %}{{ m.content }}{{ ':' if m.role == 'user' else '<end>' }}{% endfor %}"
    base = save_bytewise(tmp_path / "base", template, spare=20, tie_word_embeddings=tied)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    head, end = model.lm_head.weight.detach(), len(model.lm_head.weight) - 1
    assert lora.untrained(head, [0, end]) == []
    head[0], head[-21:] = head.mean(0), head[end].clone()
    assert lora.untrained(head, [0, 1, end]) == [0, end]
    model.save_pretrained(base)
    data = write_lines(tmp_path / "a.jsonl", [{"messages": turns(f"Box {number}", "ok")} for number in range(8)])
    flags = "--task finetune --lora 8 --lora-modules all-linear --lr 0.03 --steps 30 --eval-every 0 --trackers none"
    run(flags, "--model", base, "--data", data, "--out", tmp_path / "run")
    assert infer(finetune, tmp_path / "run", "Box 9") == "ok"
    merge(tmp_path / "run", tmp_path / "merged")
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "run/best")
    ids = transformers.AutoTokenizer.from_pretrained(base)("Box 9:ok", return_tensors="pt").input_ids
    for each in (adapted, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        assert each(ids).logits[0, -1].argmax() == end


@pytest.mark.parametrize(
    ("wrong", "message", "right"),
    [
        ("--lora-alpha 4", "needs --lora RANK", "--lora-alpha 4 --lora 2"),
        ("--lora 0", "must be above 0", "--lora 1"),
        ("--lora 2 --lora-modules q_proj,query", "query is no part of .* up_proj", "--lora 2 --lora-modules up_proj"),
        ("--messages messages --text messages", "drop them or it", "--messages messages"),
    ],
)
def test_a_refusals_advice_works(folder, tmp_path, wrong, message, right):
    check_advice([*flags_for(folder), "--out", tmp_path], wrong, message, right)
