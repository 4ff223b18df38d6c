"""Conversations from a table: a column of messages, a prompt and a completion of messages, or Alpaca's columns."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trueloop.language import turns
from trueloop.language.turns import EXAMPLE, Message
from trueloop.messages import require
from trueloop.rules.texts import NEWEST, LanguageRules
from trueloop.tables.table import Table, fold, tidy
from trueloop.tasklib.splits import NO_GROUP, keys_of

MOST_MESSAGES = 1000  # each answer is rendered after all that came before it
COMMON_OPENING = 20  # with more conversations than this, and than a twentieth of all, it is a greeting
SETTING = ("system", "tools")  # columns that go with any form
OPTIONAL = (*SETTING, "functions", "chat template kwargs", "input", "history")  # each file may have its own


@dataclass
class Conversation:
    messages: list[Message]
    where: str = "the prompt"  # its place, for error messages
    tools: Any = None
    options: dict[str, Any] = field(default_factory=dict)  # for the template, such as enable_thinking
    rules: LanguageRules = NEWEST

    def answer_turns(self) -> list[int]:
        """An assistant's greeting answers nothing, so it is only read."""
        answers = [turn for turn, message in enumerate(self.messages) if turn and is_answer(message)]
        return [turn for turn in answers if self.messages[turn].get("weight", 1) or not self.rules.reads_all_of_a_chat]

    def unanswered(self) -> "Conversation":
        """Without the last answer, if it ends with one, for the model to write that."""
        if len(self.messages) > 1 and self.messages[-1]["role"] == "assistant":
            return replace(self, messages=self.messages[:-1])
        return self

    def text_before(self, turn: int) -> str:
        return "\0".join(tidy(message["content"]) for message in self.messages[:turn])

    def with_contents(self, contents: dict[int, str]) -> "Conversation":
        changed = {turn: self.messages[turn] | {"content": content} for turn, content in contents.items()}
        return replace(self, messages=[changed.get(turn, message) for turn, message in enumerate(self.messages)])


def is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or message.get("tool_calls"))


def is_chat(columns: dict[str, str]) -> bool:
    return bool(columns.keys() & {"messages", "instruction", "question", "answer"})


def find_columns(table: Table, messages: str | None = None, answered: bool = True) -> dict[str, str]:
    """The table's names for the parts of a conversation; none if it holds no conversations."""
    if messages:
        return {"messages": table.find(messages, "--messages")} | named(table, SETTING)
    for name in named(table, ("messages", "conversations", "conversation")).values():
        if any(cell.lstrip().startswith("[") for cell in table.text(name)):
            return {"messages": name} | named(table, SETTING)
    alpaca = named(table, ("system", "instruction", "input", "output"))
    return alpaca if "instruction" in alpaca and ("output" in alpaca or not answered) else {}


def paired_columns(table: Table, prompt: str | None, completion: str | None) -> dict[str, str]:
    """The same, if a prompt or a completion holds messages."""
    pair = {role: name for role, name in (("question", prompt), ("answer", completion)) if name}
    if any(has_messages(table, name) for name in pair.values()):
        return pair | named(table, SETTING)
    return {}


def named(table: Table, roles: tuple[str, ...]) -> dict[str, str]:
    names = {fold(name): name for name in table.names}
    return {role: names[role] for role in roles if role in names}


def has_messages(table: Table, column: str) -> bool:
    return any(map(turns.holds_messages, table.text(column)))


def read(table: Table, columns: dict[str, str], rules: LanguageRules = NEWEST) -> list[Conversation]:
    if rules.reads_all_of_a_chat:
        columns = {role: name for role, name in columns.items() if role not in OPTIONAL} | named(table, OPTIONAL)
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*map(table.text, columns.values()), strict=True)]
    filled = table.format in ("Parquet", "a dataset") and rules.reads_all_of_a_chat
    return [Row(cells, table.where(row), rules, filled).conversation() for row, cells in enumerate(rows)]


def prompt_keys(table: Table, columns: dict[str, str], rules: LanguageRules = NEWEST) -> np.ndarray:
    """Equal for conversations that differ only in their last answer, in whichever form they are written."""
    return keys_of(each.text_before(max(each.answer_turns(), default=0)) for each in read(table, columns, rules))


def opening_keys(table: Table, columns: dict[str, str], rules: LanguageRules = NEWEST) -> np.ndarray:
    """Equal for the branches and the beginnings of one conversation."""
    keys = keys_of(each.text_before(first_answer(each)) for each in read(table, columns, rules))
    _, codes, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.where(counts[codes] > max(COMMON_OPENING, len(keys) / 20), np.uint64(NO_GROUP), keys)


def first_answer(conversation: Conversation) -> int:
    """The first after a user has spoken, whether it is learned or not."""
    roles = [message["role"] for message in conversation.messages]
    asked = roles.index("user") if "user" in roles else 0
    return roles.index("assistant", asked) if "assistant" in roles[asked:] else len(roles)


@dataclass
class Row:
    cells: dict[str, str]  # by their roles
    where: str
    rules: LanguageRules = NEWEST
    filled: bool = False  # with nulls, by its file's format

    def conversation(self) -> Conversation:
        messages = self.messages()
        if self.cells.get("system", "").strip() and not any(message["role"] == "system" for message in messages):
            messages.insert(0, {"role": "system", "content": self.cells["system"]})
        require(
            len(messages) <= MOST_MESSAGES or not self.rules.refuses_faults,
            f"{self.where} has {len(messages):,} messages; the limit is {MOST_MESSAGES:,}, so cut it into several",
        )
        options = self.parsed("chat template kwargs", dict, "must be a JSON object")
        return Conversation(messages, self.where, self.tools() or None, options, self.rules)

    def messages(self) -> list[Message]:
        if "messages" in self.cells:
            return self.listed("messages")
        if self.cells.keys() & {"question", "answer"}:
            return self.pair()
        parts = [self.cells.get(name, "") for name in ("instruction", "input")]
        asked = "\n\n".join(part for part in parts if part.strip())
        history = self.parsed("history", list, "must be a JSON list")
        is_pairs = all(isinstance(pair, list) and len(pair) == 2 for pair in history)
        require(is_pairs, f'{self.where}: the history must look like [["question", "answer"]]')
        pairs = [*history, (asked, self.cells.get("output", ""))]
        return [self.said(role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True)]

    def pair(self) -> list[Message]:
        """Only the completion is learned. It may hold its prompt, as a preference file's `chosen` does."""
        prompt, completion = self.side("question", "user"), self.side("answer", "assistant")
        prompt = prompt or [self.said("user", "")]
        if completion and completion[0]["role"] in ("system", "developer", "user"):
            asked = max(turn for turn, message in enumerate(completion) if message["role"] not in ("assistant", "tool"))
            prompt, completion = completion[: asked + 1], completion[asked + 1 :]
        return [message | {"weight": 0} for message in prompt] + completion

    def side(self, name: str, role: str) -> list[Message]:
        cell = self.cells.get(name, "")
        if cell.strip() in ("", "[]"):
            return []
        return self.listed(name) if turns.holds_messages(cell) else [self.said(role, cell)]

    def said(self, role: str, content: Any) -> Message:
        return {"role": role, "content": turns.text_content(content, self.where)}

    def listed(self, name: str) -> list[Message]:
        problem = f"must be a JSON list; messages look like {EXAMPLE}"
        if self.cells[name].lstrip().startswith("{"):  # one message, or the `input` of OpenAI's preference files
            item = self.parsed(name, dict, problem)
            self.cells |= {"tools": item["tools"]} if item.get("tools") else {}
            items = turns.decoded(item.get("messages", [item]), list, f"{self.where}: the messages {problem}")
        else:
            items = self.parsed(name, list, problem)
        return [turns.parse(item, self.where, self.rules) for item in items]

    def tools(self) -> list[Any]:
        """OpenAI's older `functions` lack the wrapping that templates expect."""
        problem = "must be a JSON list of objects"
        listed, functions = self.parsed("tools", list, problem), self.parsed("functions", list, problem)
        if not self.rules.reads_all_of_a_chat:
            return listed
        tools = [turns.decoded(tool, dict, f"{self.where}: the tools {problem}") for tool in listed + functions]
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]

    def parsed(self, name: str, kind: type, problem: str) -> Any:
        cell: Any = self.cells.get(name, "")
        is_blank = isinstance(cell, str) and not cell.strip()
        value = kind() if is_blank else turns.decoded(cell, kind, f"{self.where}: the {name} {problem}")
        return turns.without_nulls(value) if self.filled else value
