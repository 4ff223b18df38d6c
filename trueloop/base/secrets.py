"""Tokens and passwords among the settings, which are masked in all that a run writes.

A credential shapes nothing. A doubtful value may be none, so it is written as a fingerprint that tells runs apart.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

MASK = "***"
FINGERPRINT = re.compile(r"\*\*\*[0-9a-f]{10}")
CREDENTIAL = re.compile(r"(\w+_)?((api|auth|access|hf|hub|wandb|openai)_?(token|key)|client_secret|password)")
DOUBTFUL_WORD = re.compile(r"\w*(token|key|secret|pass|passw\w*|passphrase|passcode|pwd)|pw|pat|pin|creds?|auth|jwt")
OF_A_PLACE = re.compile(r"\w+_(file|path|dir|folder|column)")
RANDOM_LETTERS = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*(\d+[A-Za-z]+){4})[\w+=-]{20,200}")
SECRET_IN_FORMAT_3 = re.compile(
    r"(\w+_)?(token|secret|passw(or)?d|passphrase|pwd|credentials?|auth(orization)?|bearer|cookie"
    r"|(api|access|secret|private|license|account|auth|client|wandb|hf|openai|aws)_?key(_id)?)s?"
)
OF_A_VOCABULARY = re.compile(
    r"(\w+_)?(pad|eo[a-z]|bo[a-z]|unk|sep|cls|mask|end|start|stop|special|blank|image|placeholder|new|extra)\w*_tokens?"
)
IN_ANY_TEXT = re.compile(
    r"(?P<lead>://)(?P<secret>[^/\s'\"]+)(?=@[^/\s@]+)"  # a user and a password in an address
    r"|(?P<name>(?<=[?&;])(?i:[\w.-]*(?:token|key|sig|signature|secret|password|pwd|credential|auth)|x-(?:amz|goog)-[\w-]+"
    r"|expires|policy|key-pair-id|s[etvp])=)(?P<value>[^&;\s'\"]+)"  # a signed address, which also says when it ends
    r"|\b(?P<token>(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|sk-[\w-]{30,}|AKIA[A-Z0-9]{16})"
)
JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
SHORTEST = 6  # a shorter secret would be found in other text by chance
known: set[str] = set()  # the credentials
doubted: set[str] = set()


def items_of(value: Any) -> list:
    return list(value) if isinstance(value, list | tuple) else [value]


def is_text(value: Any) -> bool:
    return all(isinstance(item, str | None) for item in items_of(value))


def is_credential(name: str, value: Any) -> bool:
    """Its name says that, and nothing else."""
    return bool(CREDENTIAL.fullmatch(name)) and is_text(value)


def is_secret_in_format_3(name: str, value: Any) -> bool:
    named = SECRET_IN_FORMAT_3.fullmatch(name) and not OF_A_VOCABULARY.fullmatch(name) and not name.endswith("tokens")
    return bool(named) and is_text(value)


def is_doubtful(name: str, value: Any) -> bool:
    if not (value and is_text(value)) or OF_A_VOCABULARY.fullmatch(name) or OF_A_PLACE.fullmatch(name):
        return False
    by_name = any(map(DOUBTFUL_WORD.fullmatch, re.findall(r"[a-z]+", name.lower())))
    return by_name or is_secret_in_format_3(name, value) or bool(RANDOM_LETTERS.fullmatch(str(value)))


def is_hidden(name: str, value: Any) -> bool:
    """Whether this stands for a value that was not written down."""
    return bool(FINGERPRINT.fullmatch(str(value))) or (value == MASK and is_doubtful(name, value))


def is_masked(name: str, value: Any) -> bool:
    """Whether a secret was taken out of this value, as out of an address, with no fingerprint to stand for it."""
    return MASK in str(value) and not is_hidden(name, value)


@cache
def fingerprint(name: str, text: str) -> str:
    """Slow to compute, since a quick hash of a short password is found by trying."""
    return MASK + hashlib.scrypt(text.encode(), salt=f"trueloop {name}".encode(), n=2**14, r=8, p=5, dklen=5).hex()


def written(name: str, value: Any) -> Any:
    if value and is_credential(name, value):
        return MASK
    if is_doubtful(name, value) and not is_hidden(name, value) and masked(value) == value:
        return fingerprint(name, json.dumps(value))
    return masked(value)


def agree(name: str, one: Any, other: Any) -> bool:
    """Each may be a setting's value, or what was written down for it."""
    return one == other or written(name, one) == written(name, other)


def texts_in(value: Any) -> set[str]:
    return {item for item in items_of(value) if isinstance(item, str) and len(item) >= SHORTEST}


def found_in(settings: dict[str, Any], is_secret: Callable[[str, Any], bool]) -> set[str]:
    found = set()
    for name, value in settings.items():
        matches = [match for text in texts_in(value) for match in IN_ANY_TEXT.finditer(text)]
        parts = [match["secret"] or match["value"] or match["token"] for match in matches]
        found |= texts_in(parts + [part.partition(":")[2] for part in parts])
        if is_secret(name, value):
            found |= texts_in(value)
    return found


def without(hidden: Iterable[str], text: str) -> str:
    for secret in sorted(hidden, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def as_json(value: Any, indent: int | None = None) -> str:
    """Without the credentials. A doubtful value stays, since it may be a needed part of meta."""
    text = json.dumps(value, indent=indent, default=str)
    if not known:
        return text
    # String by string, since JSON escapes some letters, and a number may hold a secret's digits by chance.
    return JSON_STRING.sub(lambda match: json.dumps(without(known, json.loads(match[0]))), text)


def masked(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(masked, value))
    if not isinstance(value, str):
        return value
    return IN_ANY_TEXT.sub(lambda match: (match["lead"] or match["name"] or "") + MASK, value)


def masked_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Of a stored run, which an earlier release may have written in the clear."""
    return {name: written(name, value) for name, value in settings.items()}


def masked_text(text: str) -> str:
    return without(known | doubted, masked(text))
