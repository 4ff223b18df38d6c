"""Conversations from a table: lists of messages, or Alpaca's instruction, input and output."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trueloop.messages import require
from trueloop.tables.table import Table, fold

Message = dict[str, Any]
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}  # ShareGPT's and Gemini's words
KNOWN_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}
EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


@dataclass
class Conversation:
    messages: list[Message]
    where: str = "the prompt"  # its place, for error messages
    tools: Any = None

    def answer_turns(self) -> list[int]:
        """An assistant's greeting answers nothing, so it is only read."""
        return [turn for turn, message in enumerate(self.messages) if turn and is_answer(message)]

    def unanswered(self) -> "Conversation":
        """Without the last answer, if it ends with one, for the model to write that."""
        if len(self.messages) > 1 and self.messages[-1]["role"] == "assistant":
            return replace(self, messages=self.messages[:-1])
        return self


def is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or message.get("tool_calls"))


def question(text: str) -> Conversation:
    return Conversation([{"role": "user", "content": text}])


def is_chat(columns: dict[str, str]) -> bool:
    return "messages" in columns or "instruction" in columns


def find_columns(table: Table, messages: str | None = None, answered: bool = True) -> dict[str, str]:
    """The table's names for the parts of a conversation; none if it holds no conversations."""
    names = {fold(name): name for name in table.names}
    usual = [names[name] for name in ("messages", "conversations", "conversation") if name in names]
    listed = table.find(messages, "--messages") if messages else next((n for n in usual if has_lists(table, n)), "")
    if listed:
        return {"messages": listed} | {role: names[role] for role in ("system", "tools") if role in names}
    if "instruction" in names and ("output" in names or not answered):
        return {role: names[role] for role in ("system", "instruction", "input", "output") if role in names}
    return {}


def has_lists(table: Table, column: str) -> bool:
    return any(cell.lstrip().startswith("[") for cell in table.text(column))


def read(table: Table, columns: dict[str, str]) -> list[Conversation]:
    rows = zip(*map(table.text, columns.values()), strict=True)
    return [from_cells(dict(zip(columns, cells, strict=True)), table.where(row)) for row, cells in enumerate(rows)]


def only_answered(table: Table, columns: dict[str, str]) -> Table:
    unanswered = [not conversation.answer_turns() for conversation in read(table, columns)]
    return table.without(np.array(unanswered), "no answer by the assistant")


def from_cells(cells: dict[str, str], where: str) -> Conversation:
    messages = parse_messages(cells["messages"], where) if "messages" in cells else alpaca_messages(cells)
    if cells.get("system", "").strip() and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": cells["system"]})
    return Conversation(messages, where, parse_list(cells.get("tools", ""), "the tools", where) or None)


def alpaca_messages(cells: dict[str, str]) -> list[Message]:
    parts = [cells.get(name, "") for name in ("instruction", "input")]
    asked = "\n\n".join(part for part in parts if part.strip())
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": cells.get("output", "")}]


def parse_list(cell: str, what: str, where: str) -> list[Any]:
    try:
        items = json.loads(cell.strip() or "[]")
    except (ValueError, RecursionError):
        items = None
    require(isinstance(items, list), f"{where}: {what} must be a JSON list; messages look like {EXAMPLE}")
    return items


def parse_messages(cell: str, where: str) -> list[Message]:
    return [parse_message(item, where) for item in parse_list(cell, "the messages", where)]


def parse_message(item: Any, where: str) -> Message:
    shape = f"{where}: each message needs a role and a content, as in {EXAMPLE}"
    require(isinstance(item, dict) and item.keys() & {"content", "value", "tool_calls"}, shape)
    message = {name: value for name, value in item.items() if value is not None}  # Parquet fills in every field
    role = str(message.pop("from", message.get("role", ""))).strip().lower()
    require(role, shape)
    role = ROLES.get(role, role)
    require(role in KNOWN_ROLES, f"{where}: the role {role!r} is unknown; use system, user, assistant or tool")
    content = message.pop("value", message.get("content", ""))
    return message | {"role": role, "content": text_content(content, where)}


def text_content(content: Any, where: str) -> str:
    """A content is text, or a list of parts."""
    if type(content) in (str, int, float):
        return str(content)
    is_text = isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content)
    require(is_text, f"{where}: a message holds something other than text; remove that part")
    return "".join(str(part["text"]) for part in content)
