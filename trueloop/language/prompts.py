"""What is asked of a fine-tuned language model, in the form that it was trained on."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from trueloop.language import conversations, corpus, plain_text
from trueloop.language.chat import Template
from trueloop.language.conversations import Conversation
from trueloop.messages import require
from trueloop.rules.texts import LanguageRules
from trueloop.tables.frames import from_frame
from trueloop.tables.reader import Table, read_table
from trueloop.tables.table import fold
from trueloop.text.code_pages import CodePages


def read(cfg: Any, meta: dict) -> Table | list[str]:
    """What --predict names: a table, the lines of a text file, or the prompt itself."""
    if not corpus.names_a_file(cfg.predict):
        return [cfg.predict]
    if corpus.is_plain_text(cfg.predict):
        return plain_text.read_file(cfg.predict, CodePages(cfg)).removesuffix("\n").split("\n")
    expected = [*meta["columns"].values(), "prompt"] if "chat" in meta else [column(meta)]
    return read_table(cfg.predict, cfg, expect=expected)


def is_single(inputs: Any) -> bool:
    """Whether a program's input is one text, one conversation or one row, and not many."""
    is_conversation = isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], Mapping)
    return isinstance(inputs, str | Mapping) or bool(is_conversation and inputs[0].keys() & {"role", "from"})


def from_values(inputs: Any, cfg: Any, meta: dict) -> Table | list[str]:
    """The same from a DataFrame, or from texts, conversations or rows."""
    if isinstance(inputs, pd.DataFrame):
        return from_frame(inputs, cfg) if len(inputs) else []
    items = list(inputs)
    if all(isinstance(item, str) for item in items):
        return items
    if all(isinstance(item, Mapping) for item in items):
        return from_frame(pd.DataFrame(items), cfg)
    require(all(isinstance(item, list | tuple) for item in items), "give only texts, only conversations or only rows")
    require("chat" in meta, "this run was not trained on conversations; give it texts")
    return from_frame(pd.DataFrame({"messages": list(map(list, items))}), cfg)


def column(meta: dict) -> str:
    return meta["columns"].get("prompt") or meta["columns"].get("text") or "prompt"


def ending(cfg: Any, meta: dict) -> str:
    return cfg.separator if "prompt" in meta["columns"] else ""


def tokenize(asked: Table | list[str], tokenizer: Any, cfg: Any, meta: dict) -> list[list[int]]:
    if "chat" in meta:
        template = Template(meta["model"], meta["chat"])
        return [template.prompt(conversation) for conversation in as_conversations(asked, cfg, meta)]
    texts, end = asked.text(column(meta)) if isinstance(asked, Table) else asked, meta["model"]["end_token"]
    if meta["columns"] and LanguageRules.of(cfg).tokenizes_in_context:
        texts = corpus.unwrapped(tokenizer, texts, end)
    return list(corpus.tokenize_prompts(tokenizer, texts, ending(cfg, meta), end))


def as_conversations(asked: Table | list[str], cfg: Any, meta: dict) -> list[Conversation]:
    if not isinstance(asked, Table):
        return [Conversation([{"role": "user", "content": text}]) for text in asked]
    rules, trained_on = LanguageRules.of(cfg), meta["columns"].get("question")
    own_column = cfg.messages if cfg.messages in asked.names else None
    found = {"question": asked.find(trained_on)} if trained_on and fold(trained_on) in map(fold, asked.names) else {}
    if found := found or conversations.find_columns(asked, own_column, answered=False):
        return [conversation.unanswered() for conversation in conversations.read(asked, found, rules)]
    prompt = asked.find("prompt", "or messages, or instruction")
    if not rules.reads_all_of_a_chat:
        return as_conversations(asked.text(prompt), cfg, meta)
    return conversations.read(asked, {"question": prompt}, rules)
