"""Messages as OpenAI, TRL and ShareGPT write them, in the one form that chat templates read."""

import json
import re
from typing import Any

from trueloop.messages import require
from trueloop.rules.texts import LanguageRules

Message = dict[str, Any]
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}  # ShareGPT's and Gemini's words
TOOL_ROLES = {"tool", "function", "ipython", "observation"}
KNOWN_ROLES = {"system", "developer", "user", "assistant", "function_call", *TOOL_ROLES}
REASONING = ("reasoning_content", "thinking", "reasoning")  # files and templates each use one of these
MARKS = ("weight", "train", "loss")  # 0 or false: an answer that is read, but not learned
ANSWER_FIELDS = {"content", "value", "tool_calls", "function_call", "refusal", *REASONING}
EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'
A_ROLE = re.compile(rf"""\b(role|from)\\?["']\s*:\s*\\?["']({"|".join([*ROLES, *KNOWN_ROLES])})\\?["']""", re.I)
A_LIST = re.compile(r"""\s*\[\s*\{\s*["']role["']\s*:\s*["'][^"']*["']\s*,\s*["']content["']""")  # with any role


def holds_messages(cell: str) -> bool:
    """Also where the JSON is broken, which must be refused and not learned as text."""
    return cell.lstrip().startswith(("[", "{")) and bool(A_LIST.match(cell) or A_ROLE.search(cell))


def decoded(value: Any, kind: type, problem: str) -> Any:
    """A list or an object, which a file may hold as JSON text at any depth."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    require(isinstance(value, kind), problem)
    return value


def without_nulls(value: Any, depth: int = 64) -> Any:
    """Parquet gives each object every field that any row has, such as the arguments of other tools."""
    if depth and isinstance(value, dict):
        return {name: without_nulls(each, depth - 1) for name, each in value.items() if each is not None}
    return [without_nulls(each, depth - 1) for each in value] if depth and isinstance(value, list) else value


def parse(item: Any, where: str, rules: LanguageRules) -> Message:
    shape = f"{where}: each message needs a role and a content, as in {EXAMPLE}"
    item = decoded(item, dict, shape)
    message = {name: value for name, value in item.items() if value is not None}
    role = str(message.pop("from", message.get("role", ""))).strip().lower()
    require(role and item.keys() & ANSWER_FIELDS, shape)
    role = ROLES.get(role, role)
    require(role in KNOWN_ROLES, f"{where}: the role {role!r} is unknown; use system, user, assistant or tool")
    content = message.pop("value", message.get("content", ""))
    if not rules.reads_all_of_a_chat:
        return message | {"role": role, "content": text_content(content, where)}
    if rules.reads_any_text_part:
        content = list(map(with_text, content)) if isinstance(content, list) else content
        message |= {"loss": message.pop("loss_weight")} if "loss_weight" in message else {}
    if role == "function_call":  # ShareGPT's turn for a call
        return answer({"function_call": content} | message, "", where)
    if role == "assistant":
        return answer(message, content, where)
    if role in TOOL_ROLES:
        return message | {"role": "tool", "content": result_content(content, where)}
    return message | {"role": role, "content": text_content(content, where)}


def answer(message: Message, content: Any, where: str) -> Message:
    marks = [message.pop(name) for name in MARKS if name in message]
    require(all(mark in (0, 1) for mark in marks), f"{where}: a message's weight must be 0 or 1; mend it")
    thoughts = [message.pop(name) for name in REASONING if name in message]
    if isinstance(content, list):
        thoughts += [part.get("thinking") or part.get("text") or "" for part in content if is_thought(part)]
        content = [part for part in content if not is_thought(part)]
    reasoning = "\n".join(dict.fromkeys(text_content(each, where) for each in thoughts if each))
    calls = tool_calls(message.pop("tool_calls", None), message.pop("function_call", None), where)
    message |= {"role": "assistant", "content": text_content(content or message.get("refusal", content), where)}
    message |= dict.fromkeys(REASONING, reasoning) if reasoning.strip() else {}
    message |= {"tool_calls": calls} if calls else {}  # templates ask whether the field is there
    return message | {"weight": int(all(marks))}


def is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in REASONING


def tool_calls(listed: Any, single: Any, where: str) -> list[dict[str, Any]]:
    """Each with its arguments as an object. OpenAI's files hold them as text, which a template would quote again."""
    problem = f"{where}: a call of a tool needs a name, and arguments that are a JSON object; mend it"
    calls = []
    for item in decoded(listed or [], list, problem) + ([single] if single else []):
        call = decoded(item, dict, problem)
        function = decoded(call.get("function") or call, dict, problem)
        require(isinstance(function.get("name"), str), problem)
        arguments = decoded(function.get("arguments") or function.get("parameters") or {}, dict, problem)
        known = {"id": call["id"]} if call.get("id") else {}
        calls.append(known | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def result_content(content: Any, where: str) -> str:
    """A tool may return any JSON."""
    is_parts = isinstance(content, list) and content and all(part_text(part) is not None for part in content)
    if isinstance(content, str) or is_parts:
        return text_content(content, where)
    return json.dumps(content, ensure_ascii=False)


def text_content(content: Any, where: str) -> str:
    """A content is text, or a list of parts."""
    if type(content) in (str, int, float):
        return str(content)
    texts = list(map(part_text, content if isinstance(content, list) else [None]))
    require(None not in texts, f"{where}: a message holds something other than text; remove that part")
    return "".join(map(str, texts))


def with_text(part: Any) -> Any:
    """A part of words, with those under "text". Files also have them under "value" or "content", or a level down."""
    if not isinstance(part, dict) or not (is_thought(part) or str(part.get("type")).split("_")[-1] == "text"):
        return part
    words = next((part[name] for name in ("text", "value", "content") if part.get(name) is not None), None)
    return part | {"text": words.get("value") if isinstance(words, dict) else words}


def part_text(part: Any) -> Any:
    if not isinstance(part, dict):
        return None
    kind = str(part.get("type", "text"))
    return part.get("refusal") if kind == "refusal" else part.get("text") if kind.endswith("text") else None
