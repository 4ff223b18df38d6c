"""Flags and YAML files as words, and words as typed values."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml

from trueloop.encoding import read_text
from trueloop.messages import flag, require
from trueloop.settings import Limit

Words = dict[str, list[list[str]]]  # a setting's words, for each time that it is given
MOST_YAML_BYTES = 100_000
NULL = "null (YAML's)"  # as a word, which no one would type
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
COMMA = re.compile(r"(?<!\\),(?!\s)")  # one that is escaped, or followed by a space, is part of a name


def read_flags(argv: list[str]) -> Words:
    """The words behind each flag. They get their types later, once the task has added its own flags."""
    flags: Words = {}
    for word in argv:
        if word.startswith("--") or word == "-h":
            name, *words = ("help" if word == "-h" else word.lstrip("-")).split("=", 1)
            flags.setdefault(name.replace("-", "_"), []).append(words)
        else:
            require(flags, f"{word} is not a flag; see --help")
            words.append(word)
    return flags


def read_yaml(path: Path) -> Words:
    """The same from a file, as text, since YAML's own typing reads 1e-4 as a string and `no` as false."""
    if path.stat().st_size > MOST_YAML_BYTES:
        raise ValueError(f"{path} is too large for settings; the limit is {MOST_YAML_BYTES:,} bytes")
    lines = f"{path} must hold lines of `setting: value`"
    try:
        tree = yaml.compose(read_text(path))
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    except RecursionError:
        raise ValueError(f"{lines}, and is nested past the limit of one list") from None
    if not isinstance(tree, yaml.MappingNode) or any(key.id != "scalar" for key, _ in tree.value):
        raise ValueError(lines)
    flags = {}
    for key, value in tree.value:
        name = key.value.replace("-", "_")
        items = value.value if value.id == "sequence" else [value]
        require(all(item.id == "scalar" for item in items), f"{lines}: see {name}")
        require(name not in flags, f"{path} sets {name} 2 times; keep one")
        require(name != "config", f"{path} cannot name another --config; join the two files")
        nulls = [item.value for item in items if item.tag.endswith("null")]
        require("" not in nulls, f"{path} gives {name} no value; give it one, or null, or delete the line")
        flags[name] = [[NULL if item.tag.endswith("null") else item.value for item in items]]
    return flags


def members(kind: Any) -> Iterator[Any]:
    """The alternatives of a type, without their annotations."""
    if get_origin(kind) is Annotated:
        yield from members(get_args(kind)[0])
    elif get_origin(kind) in (Union, UnionType):
        for member in get_args(kind):
            yield from members(member)
    elif kind is not NoneType:
        yield kind


def annotations(kind: Any) -> Iterator[Any]:
    """What `Annotated` adds anywhere in a type."""
    yield from getattr(kind, "__metadata__", ())
    for argument in get_args(kind):
        yield from annotations(argument)


def convert(name: str, times: list[list[str]], kind: Any) -> Any:
    """Words as the first member of the type that they fit. Lists add up; of other values, the last one wins."""
    if times[-1] == [NULL] and (NoneType in get_args(kind) or NoneType in get_args(getattr(kind, "__origin__", None))):
        return None
    require(NULL not in times[-1], f"{flag(name)} takes {', '.join(choices(kind))}, not null")
    for member in members(kind):
        if (sequence := get_origin(member)) in (list, tuple):
            fixed_length = sequence is tuple and ... not in get_args(member)
            words = times[-1] if fixed_length else [word for words in times for word in words]
            parts = [part.replace("\\,", ",") for word in words for part in split_list(word, get_args(member)[0])]
            return sequence(convert(name, [[part]], get_args(member)[0]) for part in parts)
        with suppress(ValueError, KeyError, TypeError):
            [word] = times[-1] or (["true"] if member is bool else [])
            if get_origin(member) is Literal:
                return {str(choice): choice for choice in get_args(member)}[word]
            return BOOLEANS[word.lower()] if member is bool else member(word)
    raise ValueError(f"{flag(name)} takes {', '.join(choices(kind))}, not {' '.join(times[-1]) or 'nothing'}")


def split_list(word: str, kind: Any) -> list[str]:
    return COMMA.split(word) if kind is str else [part.strip() for part in word.split(",")]


def choices(kind: Any) -> list[str]:
    found: list[str] = []
    for member in members(kind):
        if get_origin(member) is Literal:
            found += map(str, get_args(member))
        elif get_origin(member) in (list, tuple):
            found.append("|".join(choices(get_args(member)[0])) + " ...")
        else:
            found.append(getattr(member, "__name__", str(member)))
    return found


def check_limits(name: str, value: Any, kind: Any) -> None:
    numbers = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, int | float)]
    for limit in annotations(kind):
        for number in numbers if isinstance(limit, Limit) else ():
            require(limit.holds(number), f"{flag(name)} must be {limit.wording}, not {number}")


def as_words(settings: dict[str, Any]) -> list[str]:
    """The flags that give these settings."""
    words = []
    for name, value in settings.items():
        first, *rest = value if value and isinstance(value, list | tuple) else [NULL if value is None else value]
        words += [f"{flag(name)}={first}", *map(str, rest)]
    return words
