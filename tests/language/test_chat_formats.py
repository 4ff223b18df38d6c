"""The loss covers just what a file marks as the answer, as the file holds it. A token is a byte here."""

import json
import time

import datasets
import pytest
from task_checks import write_csv
from tiny_models import new_cfg, save_bytewise, turns, write_lines
from tokenizers import Tokenizer, models, pre_tokenizers

from tasks import finetune
from trueloop.language import corpus, pretrained, prompts

ROLE, END = "{% for m in messages %}{{ m.role }}:", "<end>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}{{ mode }}"
TEMPLATES = {
    "usual": TOOLS + ROLE + "{{ m.content }}" + CALLS + END,
    "no calls": ROLE + "{{ m.content }}" + END,
    "first call": ROLE + "{{ m.content }}" + CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]") + END,
    "prints arguments": ROLE + "{{ m.content }}" + CALLS.replace(" | tojson", "") + END,
    "adds arguments": ROLE + "{{ m.content }}" + CALLS.replace(" | tojson", " + ''") + END,
    "cuts thoughts": ROLE + "{{ m.content.split('</think>')[-1] }}" + END.replace("assistant:", "assistant:<think>\\n"),
    "thinking field": ROLE + "{{ '(' + m.thinking + ')' if m.thinking }}{{ m.content }}" + END,
    "closes thoughts": ROLE
    + "{{ '<think>' + (m.reasoning_content or '') + '</think>' if m.role != 'user' }}{{ m.content }}"
    + END.replace("assistant:", "assistant:<think></think>"),
    "no system": ROLE.replace("messages", "messages if m.role != 'system'") + "{{ m.content }}" + END,
    "moves the system": ROLE.replace("messages", "messages[1:]")
    + "{{ messages[0].content + '|' if loop.last and m.role == 'user' }}{{ m.content }}"
    + END,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_bytewise(tmp_path_factory.mktemp("model"), TEMPLATES["usual"])


@pytest.fixture(scope="module")
def described(model):
    return pretrained.describe(str(model))


@pytest.fixture
def learned(model, described, tmp_path, monkeypatch):
    """Gives each training row of a file as text, with what carries loss in «»."""
    monkeypatch.setattr(pretrained, "describe", lambda name: described)
    decode = pretrained.load_tokenizer(described).decode

    def learned(data, template="usual", split="train", **changes):
        chat = {"template": TEMPLATES[template], "special_tokens": {"eos_token": "<eos>"}}
        monkeypatch.setattr(finetune.chat, "describe", lambda name: chat)
        data = write_lines(tmp_path / "a.jsonl", data) if isinstance(data, list) else data
        rows = finetune.load_data(new_cfg(finetune, data=data, model=model, **changes))[0][split]
        texts = []
        for row in range(len(rows)):
            [inputs], [targets] = (side.tolist() for side in rows.__getitems__([row]))
            text = ""
            for token, target in zip([*inputs, targets[-1]], [-100, *targets], strict=True):
                piece = decode([max(token, 0)], skip_special_tokens=False) * (token >= 0)
                text += f"«{piece}»" if target >= 0 else piece
            texts.append(text.replace("»«", ""))
        return texts

    return learned


def said(role, content=None, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments):
    return {"id": "a", "type": "function", "function": {"name": name, "arguments": arguments}}


def chat(*messages, **columns):
    return {"messages": [said("user", "Q"), *messages], **columns}


Q, A, B = said("user", "Q"), said("assistant", "A"), said("assistant", "B")
ASKED = "user:Q<end>assistant:"
ONE = ASKED + "«A<end>»"
SECOND = ASKED + "B<end>" + ONE
RING = '«ring{"bell": 1}<end>»'
FORMS = {
    "TRL's pair": ({"prompt": [Q], "completion": [A]}, ONE),
    "a pair with history": ({"prompt": [Q, B, Q], "completion": [A]}, SECOND),
    "a text before messages": ({"prompt": "Q", "completion": [A]}, ONE),
    "messages before a text": ({"prompt": [Q], "completion": "A"}, ONE),
    "a completion that repeats its prompt": ({"prompt": "Q", "completion": [Q, B, Q, A]}, SECOND),
    "a weight": (chat(B | {"weight": 0}, Q, A | {"weight": 1}), SECOND),
    "a flag to train": (chat(B | {"train": False}, Q, A), SECOND),
    "ShareGPT's weight": (
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "B", "weight": 0.0}, Q, A]},
        SECOND,
    ),
    "a developer": ({"messages": [said("developer", "S"), Q, A]}, "system:S<end>" + ONE),
    "parts": (chat(said("assistant", [{"type": "text", "text": ""}, {"type": "output_text", "text": "A"}])), ONE),
    "a refusal": (chat(said("assistant", refusal="A")), ONE),
    "a refusal as a part": (chat(said("assistant", [{"type": "refusal", "refusal": "A"}])), ONE),
    "arguments as text": (chat(said("assistant", tool_calls=[call("ring", '{"bell":1}')])), ASKED + RING),
    "arguments as an object": (chat(said("assistant", tool_calls=[call("ring", {"bell": 1})])), ASKED + RING),
    "a flat call": (chat(said("assistant", tool_calls=[{"name": "ring", "arguments": {"bell": 1}}])), ASKED + RING),
    "no calls": (chat(A | {"tool_calls": []}), ONE),
    "OpenAI's older functions": (
        chat(
            said("assistant", function_call={"name": "ring", "arguments": '{"bell": 1}'}),
            said("function", {"rang": True}),
            A,
            functions=[{"name": "ring"}],
        ),
        f'ring;{ASKED}{RING}tool:{{"rang": true}}<end>assistant:«A<end>»',
    ),
    "ShareGPT's calls": (
        chat(
            {"from": "function_call", "value": '{"name": "ring", "arguments": {"bell": 1}}'},
            {"from": "observation", "value": "R"},
            A,
            tools='[{"name": "ring"}]',
        ),
        f"ring;{ASKED}{RING}tool:R<end>assistant:«A<end>»",
    ),
    "a pair with tools": ({"prompt": [Q], "completion": [A], "tools": [call("ring", {})]}, "ring;" + ONE),
    "options for the template": (chat(A, chat_template_kwargs={"mode": "calm;"}), "calm;" + ONE),
    "Alpaca's history": ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, ONE + ONE),
    "texts": ({"prompt": "Q", "completion": " A"}, "Q\n« A<eos>»"),
    "a text with its own end": ({"prompt": "Q", "completion": "A<eos>"}, "Q\n«A<eos>»"),
    "a document with its own end": ({"text": "QA<eos>"}, "Q«A<eos>»"),
    "JSON that is no conversation": ({"prompt": "Q", "completion": [{"role": "cook"}]}, 'Q\n«[{"role": "cook"}]<eos>»'),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_loss_covers_just_the_answer_of(form, learned):
    row, expected = FORMS[form]
    assert learned([row]) == [expected]


THOUGHT = "assistant:<think>\n«T</think>A<end>»"


@pytest.mark.parametrize(
    ("template", "answer", "expected"),
    [
        ("cuts thoughts", said("assistant", "<think>T</think>A"), THOUGHT),
        ("cuts thoughts", said("assistant", "<think>\nT</think>A"), THOUGHT),
        ("cuts thoughts", said("assistant", "T</think>A"), THOUGHT),
        ("cuts thoughts", A | {"reasoning_content": "T"}, "assistant:<think>\n«T\n</think>\n\nA<end>»"),
        ("cuts thoughts", said("assistant", "<b>A"), "assistant:<think>\n«<b>A<end>»"),
        ("thinking field", A | {"reasoning": "T"}, "assistant:«(T)A<end>»"),
        (
            "thinking field",
            said("assistant", [{"type": "thinking", "thinking": "T"}, {"text": "A"}]),
            "assistant:«(T)A<end>»",
        ),
        ("closes thoughts", A | {"thinking": "T"}, "assistant:<think>«T</think>A<end>»"),
        ("prints arguments", said("assistant", tool_calls=[call("ring", {"bell": 1})]), "assistant:" + RING),
        ("adds arguments", said("assistant", tool_calls=[call("ring", '{"bell": 1}')]), "assistant:" + RING),
    ],
)
def test_the_answer_is_whole_whatever_the_template_does(learned, template, answer, expected):
    assert learned([chat(answer)], template) == ["user:Q<end>" + expected]


def test_a_template_that_moves_the_system_prompt_puts_no_loss_on_the_question(learned):
    assert learned([chat(A, system="S")], "moves the system") == ["user:S|Q<end>assistant:«A<end>»"]


TWO_CALLS = said("assistant", tool_calls=[call("ring", {"bell": 1})] * 2)


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        ("no calls", chat(TWO_CALLS), "template leaves out a call of a tool"),
        ("first call", chat(TWO_CALLS), "template leaves out a call of a tool"),
        ("usual", chat(A | {"reasoning_content": "T"}), "template leaves out the answer's reasoning"),
        ("no system", chat(A, system="S"), "template leaves out the system message"),
        ("usual", chat(A | {"weight": 0.5}), "weight must be 0 or 1"),
        ("usual", chat(said("assistant", tool_calls=[call("ring", "{bell")])), "arguments that are a JSON object"),
        ("usual", chat(A, chat_template_kwargs={"chat_template": "{{ 1 }}"}), "template refuses this"),
        ("usual", {"prompt": str([Q]), "completion": str([A])}, "must be a JSON list"),
        ("usual", {"prompt": [said("customer", "Q")], "completion": "A"}, "the role 'customer' is unknown"),
        ("usual", {"messages": [Q, A] * 501}, "1,002 messages; the limit is 1,000"),
    ],
)
def test_what_would_be_lost_is_refused_with_its_line(learned, template, row, message):
    with pytest.raises(ValueError, match=f"line 1.*{message}"):
        learned([row], template)


@pytest.mark.parametrize(
    ("row", "advice", "expected"),
    [
        ({"prompt": [Q], "chosen": [A], "rejected": [B]}, {"completion": "chosen"}, ONE),
        ({"chosen": [Q, B, Q, A], "rejected": [Q, B, Q, B]}, {"completion": "chosen"}, SECOND),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {"completion": "chosen"}, "Q\n«A<eos>»"),
        ({"conversations": [Q, B, Q], "chosen": A, "rejected": B}, {"completion": "chosen"}, SECOND),
        (
            {
                "input": {"messages": [Q], "tools": [call("ring", {})]},
                "preferred_output": [A],
                "non_preferred_output": [B],
            },
            {"prompt": "input", "completion": "preferred_output"},
            "ring;" + ONE,
        ),
    ],
)
def test_preferences_are_refused_and_the_advice_learns_the_better_answer(learned, row, advice, expected):
    with pytest.raises(ValueError, match="set " + " ".join(f"--{flag} {name}" for flag, name in advice.items())):
        learned([row])
    assert learned([row], **advice) == [expected]


def test_answers_that_are_marked_as_bad_are_left_out(learned):
    rows = [{"prompt": [Q], "completion": [B], "label": False}, {"prompt": [Q], "completion": [A], "label": True}]
    assert learned(rows) == [ONE]
    assert learned([chat(B, kto_tag=False), chat(B | {"weight": 0}, kto_tag=True), chat(A, kto_tag=True)]) == [ONE]
    assert learned([{"q": "Q", "a": "A", "label": False}], prompt="q", completion="a") == ["Q\n«A<eos>»"]


def test_conversations_are_never_learned_as_their_json(learned, tmp_path):
    with pytest.raises(ValueError, match="'text' holds conversations; set --messages"):
        learned([{"text": [Q, A]}])
    for row in (chat(A), {"prompt": "Q", "completion": "A"}):
        with pytest.raises(ValueError, match=r"holds JSON records.*\.jsonl"):
            learned(write_lines(tmp_path / "chat.txt", [row]))
    assert learned(write_csv(tmp_path / "a.csv", [("prompt", "completion"), map(json.dumps, ([Q], [A]))])) == [ONE]


def test_parquets_nulls_are_no_arguments_but_a_files_own_are(learned, tmp_path):
    rows = [
        chat(said("assistant", tool_calls=[call("ring", each)])) for each in ({"bell": 1}, {"door": None, "gong": 2})
    ]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    assert learned(tmp_path / "a.parquet") == [ASKED + RING, ASKED + '«ring{"gong": 2}<end>»']
    assert learned(rows)[1] == ASKED + '«ring{"door": null, "gong": 2}<end>»'


def test_each_file_has_its_own_system_prompt_and_tools(learned, tmp_path):
    val = write_lines(tmp_path / "val.jsonl", [chat(A, system="S")])
    assert learned([chat(A, tools=[call("ring", {})])], split="val", val_data=val) == ["system:S<end>" + ONE]


def test_an_older_run_reads_its_file_as_it_did(learned):
    row = chat(B | {"weight": 0}, Q, said("assistant", tool_calls=[call("ring", "{}")]))
    assert learned([row], run_format=2) == [ASKED + "«B<end>»" + ASKED + '«ring"{}"<end>»']
    assert learned([{"prompt": "Q", "completion": "A<eos>"}], run_format=2) == ["Q\n«A<eos><eos>»"]


def test_a_prompt_of_messages_is_asked_as_it_was_trained(model, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"asked": [Q, B, Q], "completion": [A], "system": "S"}])
    cfg = new_cfg(finetune, data=data, model=model, prompt="asked", predict=data)
    meta = finetune.load_data(cfg)[1]
    tokenizer = pretrained.load_tokenizer(meta["model"])
    [ids] = prompts.tokenize(prompts.read(cfg, meta), tokenizer, cfg, meta)
    assert tokenizer.decode(ids, skip_special_tokens=False) == "system:S<end>" + SECOND.partition("«")[0]


def test_a_completion_gets_no_space_that_the_file_does_not_hold():
    tokenizer = Tokenizer(models.BPE({"▁": 0, "\n": 1, "A": 2}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    assert list(corpus.continuations(tokenizer, ["A", " A"])) == [[2], [0, 2]]


def test_a_huge_cell_costs_no_more_than_its_row(learned):
    start = time.process_time()
    assert learned([{"messages": turns("Q" * 9_000_000, "A")}], context=14) == ["QQ<end>assistant:«A<end>»"]
    assert learned([{"prompt": "Q" * 4_900_000, "completion": "A" * 4_900_000}], context=6) == ["QQ\n«AAAA»"]
    assert time.process_time() - start < 5
