"""What --predict asks of a fine-tuned language model, in the form that it was trained on."""

from typing import Any

from trueloop.language import conversations, corpus
from trueloop.language.chat import Template
from trueloop.language.conversations import Conversation
from trueloop.tables.reader import Table, read_table
from trueloop.text.code_pages import CodePages


def read(cfg: Any, meta: dict) -> Table | list[str]:
    """A table, the lines of a text file, or the prompt itself."""
    if not corpus.names_a_file(cfg.predict):
        return [cfg.predict]
    if corpus.is_plain_text(cfg.predict):
        return corpus.read_file(cfg.predict, CodePages(cfg)).removesuffix("\n").split("\n")
    expected = [*meta["columns"].values(), "prompt"] if "chat" in meta else [column(meta)]
    return read_table(cfg.predict, cfg, expect=expected)


def column(meta: dict) -> str:
    return meta["columns"].get("prompt") or meta["columns"].get("text") or "prompt"


def ending(cfg: Any, meta: dict) -> str:
    return cfg.separator if "prompt" in meta["columns"] else ""


def tokenize(asked: Table | list[str], tokenizer: Any, cfg: Any, meta: dict) -> list[list[int]]:
    if "chat" in meta:
        template = Template(meta["model"], meta["chat"])
        return [template.prompt(conversation) for conversation in as_conversations(asked, cfg)]
    texts = asked.text(column(meta)) if isinstance(asked, Table) else asked
    return list(corpus.tokenize_prompts(tokenizer, texts, ending(cfg, meta), meta["model"]["end_token"]))


def as_conversations(asked: Table | list[str], cfg: Any) -> list[Conversation]:
    if not isinstance(asked, Table):
        return [conversations.question(text) for text in asked]
    own_column = cfg.messages if cfg.messages in asked.names else None
    if columns := conversations.find_columns(asked, own_column, answered=False):
        return [conversation.unanswered() for conversation in conversations.read(asked, columns)]
    return as_conversations(asked.text(asked.find("prompt", "or messages, or instruction")), cfg)
