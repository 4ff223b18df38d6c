"""Which columns of a table a language model learns from, and which of its rows."""

from typing import Any

import numpy as np

from trueloop.language import conversations
from trueloop.messages import require
from trueloop.rules.texts import LanguageRules
from trueloop.tables.table import Table, fold
from trueloop.tasklib.splits import is_training

USUAL = ["prompt", "completion", "text", "messages", "instruction", "output"]
LEARNED = ("completion", "output", "messages", "answer", "text")
PREFERENCES = [("chosen", "rejected"), ("preferred output", "non preferred output")]  # TRL's, and OpenAI's


def asked_for(cfg: Any) -> dict[str, str]:
    """The columns that flags name, by their roles."""
    roles = ("text", "prompt", "completion", "messages")
    asked = {role: getattr(cfg, role) for role in roles if getattr(cfg, role, None)}
    if "messages" in asked and len(asked) > 1:
        raise ValueError("--messages goes without --text, --prompt and --completion; drop them or it")
    if "text" in asked and len(asked) > 1:
        raise ValueError("give --text, or --prompt and --completion, not both")
    return asked


def saved(cfg: Any) -> dict[str, str]:
    """Those of the run that is being scored."""
    return {} if is_training(cfg) else cfg.meta["columns"]


def choose(table: Table, cfg: Any) -> dict[str, str]:
    """A flag's choice comes first, then pairs, conversations, and a column named text."""
    asked = asked_for(cfg)
    if not LanguageRules.of(cfg).reads_all_of_a_chat:
        return simple_chat_columns(table, asked, cfg) or saved(cfg) or text_columns(table, asked)
    if not asked:
        refuse_preferences(table)
    is_scored_as_text = not is_training(cfg) and "chat" not in cfg.meta
    if hasattr(cfg, "messages") and not is_scored_as_text and (columns := chat_columns(table, asked)):
        return columns
    require(is_training(cfg) or is_scored_as_text, f"{table.source} holds no conversations, as this run's data did")
    columns = saved(cfg) or text_columns(table, asked)
    for name in columns.values():
        fix = "set --messages to it" if is_training(cfg) else "this run was trained on text, so give text"
        require(not conversations.has_messages(table, name), f"{table.source}: {name!r} holds conversations; {fix}")
    return columns


def refuse_preferences(table: Table) -> None:
    for pair in PREFERENCES:
        if len(names := conversations.named(table, pair)) == 2:
            prompt = "--prompt input " * (pair[0] != "chosen")
            raise ValueError(
                f"{table.source} holds preferences; set {prompt}--completion {names[pair[0]]} to learn the better "
                "answers, or train by DPO as in docs/after-training.md"
            )


def chat_columns(table: Table, asked: dict[str, str]) -> dict[str, str]:
    if "text" in asked:
        return {}
    if "messages" in asked or not (asked or has_pairs(table)):
        return conversations.find_columns(table, asked.get("messages"))
    completion = table.find(asked.get("completion", "completion"), "--completion")
    if "prompt" in asked:
        return conversations.paired_columns(table, table.find(asked["prompt"], "--prompt"), completion)
    prompts = conversations.named(table, ("prompt", "messages", "conversations"))
    return conversations.paired_columns(table, next(iter(prompts.values()), None), completion)


def simple_chat_columns(table: Table, asked: dict[str, str], cfg: Any) -> dict[str, str]:
    if not hasattr(cfg, "messages"):  # a task of the user's own, which does not expect any
        return {}
    if cfg.meta:  # either form of conversation can be scored, whichever was trained on
        return conversations.find_columns(table, asked.get("messages")) if "chat" in cfg.meta else {}
    if "messages" not in asked and (asked or has_pairs(table) or not LanguageRules.of(cfg).finds_conversations):
        return {}
    return conversations.find_columns(table, asked.get("messages"))


def has_pairs(table: Table) -> bool:
    return {"prompt", "completion"} <= set(map(fold, table.names))


def text_columns(table: Table, asked: dict[str, str]) -> dict[str, str]:
    roles = ["text"] if "text" in asked or not (asked or has_pairs(table)) else ["prompt", "completion"]
    flags = {role: f"--{role}" if asked else "set --text, --messages, or --prompt and --completion" for role in roles}
    return {role: table.find(asked.get(role, role), flags[role]) for role in roles}


def with_targets(table: Table, columns: dict[str, str], cfg: Any) -> Table:
    """Only the rows that have something to learn."""
    if LanguageRules.of(cfg).skips_bad_examples:
        table = without_bad_examples(table, columns)
    if conversations.is_chat(columns):
        unanswered = [not each.answer_turns() for each in conversations.read(table, columns, LanguageRules.of(cfg))]
        return table.without(np.array(unanswered), "no answer by the assistant")
    return table.without_blanks([columns.get("completion") or columns["text"]])


def without_bad_examples(table: Table, columns: dict[str, str]) -> Table:
    """An unpaired preference file marks them as false: TRL's in `label`, and LLaMA-Factory's in `kto_tag`."""
    is_trls = "completion" in map(fold, columns.values())
    for name in conversations.named(table, ("kto tag", *["label"] * is_trls)).values():
        marks = np.array([cell.strip().lower() for cell in table.text(name)])
        if name not in columns.values() and np.isin(marks, ["true", "false"]).all():
            table = table.without(marks == "false", f"a false {name!r}, which marks a bad answer")
    return table
