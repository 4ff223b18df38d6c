"""Conversations as tokens, through a model's chat template, with the loss on the assistant's answers alone."""

import datetime
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from trueloop import optional
from trueloop.language import pretrained
from trueloop.language.conversations import Conversation
from trueloop.language.turns import REASONING, Message
from trueloop.messages import log, require

PLAIN_TEMPLATE = (  # for a model that brings none
    "{{ bos_token if bos_token and bos_token != eos_token }}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)
TODAY = datetime.date(2025, 1, 1)  # for templates that print the date: with the real one, no run could resume tomorrow
DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
MARK, OTHER_MARK = "3f9c1e", "7d2b5a"  # contents that no template holds
DEVELOPER = re.compile(r"""["']developer["']""")
TAG_OR_WORD = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)


def describe(name: str) -> dict[str, Any]:
    """The template of a model, as JSON for meta."""
    tokenizer = pretrained.load_auto_tokenizer(name)
    if not tokenizer.chat_template:
        log.info(f"{name} has no chat template, so turns are led by 'User:' and 'Assistant:'")
    template = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE
    special = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    return {"template": template, "special_tokens": special}


@dataclass
class Transcript:
    """Text that the model reads in one row."""

    text: str = ""
    answers: list[tuple[int, int]] = field(default_factory=list)  # where each starts and ends

    def cropped(self, reach: int) -> "Transcript":
        """Without the text that is too far from the start of the first answer to be in its row."""
        first = self.answers[0][0]
        cut = max(first - reach, 0)
        return Transcript(self.text[cut : first + reach], [(start - cut, end - cut) for start, end in self.answers])


class Template:
    def __init__(self, model: dict[str, Any], chat: dict[str, Any]) -> None:
        """From what `pretrained.describe` and `describe` gave."""
        self.tokenizer = pretrained.load_tokenizer(model)
        self.source = DATE_CALL.sub(lambda call: repr(TODAY.strftime(call[2])), chat["template"])
        self.renderer = optional.require("transformers").PreTrainedTokenizerFast(
            tokenizer_object=self.tokenizer, chat_template=self.source, **chat["special_tokens"]
        )
        self.end_of_text = chat["special_tokens"]["eos_token"]
        self.end_of_turn = self.find_end_of_turn()
        self.checked_roles: set[tuple[str, ...]] = set()

    def find_end_of_turn(self) -> str:
        """The first special token after an answer, or "" if the template has none."""
        _, found, after = self.trial({"content": MARK}).rpartition(MARK)
        if not found:  # as some do that are written for images
            raise ValueError("the model's chat template leaves out an answer in plain text; give another --model")
        added = [token.content for token in self.tokenizer.get_added_tokens_decoder().values()]
        return min((token for token in added if token.strip() and token in after), key=after.index, default="")

    def trial(self, answer: Message) -> str:
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": ""} | answer]
        return self.text_of(Conversation(exchange, "a plain question and answer"), 2, asking=False)

    @cached_property
    def takes_objects(self) -> bool:
        """Whether it turns a call's arguments into JSON itself. Some expect them as text."""
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {MARK: 1}}}
        try:
            return f"{{'{MARK}'" not in self.trial({"tool_calls": [call]})
        except ValueError:
            return False

    @cached_property
    def wants_reasoning_inline(self) -> bool:
        """Whether the model thinks between tags, and its template reads no field for that."""
        return "</think>" in self.source and MARK not in self.trial(dict.fromkeys(REASONING, MARK))

    def end_tokens(self) -> list[int]:
        tokens = dict.fromkeys([self.end_of_turn or self.end_of_text, self.end_of_text])
        return [self.tokenizer.token_to_id(token) for token in tokens]

    def text_of(self, conversation: Conversation, turns: int, asking: bool) -> str:
        """The first turns, and if `asking` the opening of an answer. transformers renders it in Jinja's sandbox."""
        try:
            return self.renderer.apply_chat_template(
                conversation.messages[:turns],
                tools=conversation.tools,
                add_generation_prompt=asking,
                tokenize=False,
                chat_template=self.source,  # so that a file's options cannot bring another
                **conversation.options,
            )
        except Exception as error:  # whatever the template raises
            raise ValueError(f"{conversation.where}: the model's chat template refuses this ({error})") from None

    def fitted(self, conversation: Conversation) -> Conversation:
        """In the words that this template knows. It is refused if the template would leave out a turn."""
        if not conversation.rules.fits_the_template:
            return conversation
        conversation = replace(conversation, messages=list(map(self.fitted_message, conversation.messages)))
        roles = tuple(message["role"] for message in conversation.messages)
        if roles not in self.checked_roles:
            asked = len(conversation.unanswered().messages)
            marks = {turn: f"{MARK}{turn}x" for turn in range(asked) if roles[turn] != "assistant"}
            text = self.text_of(conversation.with_contents(marks), asked, asking=True)
            for turn, mark in marks.items():
                require(mark in text, left_out(f"the {roles[turn]} message", conversation))
            self.checked_roles.add(roles)
        return conversation

    def fitted_message(self, message: Message) -> Message:
        message = dict(message)
        if message["role"] == "developer" and not DEVELOPER.search(self.source):
            message["role"] = "system"
        if "reasoning" in message and self.wants_reasoning_inline:
            content = f"<think>\n{message['reasoning']}\n</think>\n\n{message['content']}"
            message = {name: value for name, value in message.items() if name not in REASONING} | {"content": content}
        if "tool_calls" in message and not self.takes_objects:
            message["tool_calls"] = [with_text_arguments(call) for call in message["tool_calls"]]
        return message

    def prompt(self, conversation: Conversation) -> list[int]:
        """The tokens after which the model answers."""
        text = self.text_of(self.fitted(conversation), len(conversation.messages), asking=True)
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def exchange(self, conversation: Conversation, turn: int) -> tuple[str, str]:
        """The text that prompts an answer, and all of that answer."""
        prompt = self.text_of(conversation, turn, asking=True)
        answered = self.text_of(conversation, turn + 1, asking=False)
        if not conversation.rules.fits_the_template:
            start = common_length(prompt, answered)
            return answered[:start], answered[start:]
        message = conversation.messages[turn]
        if answered.startswith(prompt) and not lacking(message, answered[len(prompt) :]):
            return prompt, answered[len(prompt) :]
        for verbatim in (False, True):
            opening, whole = self.turn_alone(conversation, turn, verbatim)
            if lack := lacking(message, whole):
                continue
            start = written_already(opening, whole)
            unused, answer = opening[start:], whole[start:]
            if unused.strip() and unused.split()[0] in answer:  # the prompt would close a thought that is yet to come
                prompt = prompt.removesuffix(unused)
            return prompt, answer
        raise ValueError(left_out(lack, conversation))

    def turn_alone(self, conversation: Conversation, turn: int, verbatim: bool) -> tuple[str, str]:
        """What follows the turn before, when asking and when answered, for a template may then change all earlier text.

        A `verbatim` content is put in afterwards, so that the template cannot cut the reasoning out of it.
        """
        marked = conversation.with_contents({turn - 1: MARK} | ({turn: OTHER_MARK} if verbatim else {}))
        opening = self.text_of(marked, turn, asking=True).rpartition(MARK)[2]
        whole = self.text_of(marked, turn + 1, asking=False).rpartition(MARK)[2]
        return opening, whole.replace(OTHER_MARK, conversation.messages[turn]["content"]) if verbatim else whole

    def transcripts(self, conversation: Conversation) -> Iterator[Transcript]:
        """One, unless the template rewrites earlier turns: each answer follows the very text that would prompt it."""
        transcript = Transcript()
        fitted = self.fitted(conversation)
        for turn in conversation.answer_turns():
            prompt, answer = self.exchange(fitted, turn)
            if not prompt.startswith(transcript.text):
                yield transcript
                transcript = Transcript()
            transcript.text = prompt + self.through_end_token(answer)
            transcript.answers.append((len(prompt), len(transcript.text)))
        if transcript.answers:
            yield transcript

    def through_end_token(self, answer: str) -> str:
        """The model never writes what follows that token, such as a line break."""
        if self.end_of_turn and self.end_of_turn in answer:
            return answer[: answer.rindex(self.end_of_turn) + len(self.end_of_turn)]
        if any(answer.rstrip().endswith(token) for token in self.renderer.added_tokens_encoder if token.strip()):
            return answer.rstrip()  # a call of a tool may have a token of its own
        return answer + self.end_of_text

    def rows(
        self, conversations: list[Conversation], reach: int = sys.maxsize
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids of each row, and which of them carry loss."""
        for start in range(0, len(conversations), pretrained.TEXTS_AT_ONCE):
            batch = conversations[start : start + pretrained.TEXTS_AT_ONCE]
            transcripts = [transcript.cropped(reach) for each in batch for transcript in self.transcripts(each)]
            encodings = self.tokenizer.encode_batch([each.text for each in transcripts], add_special_tokens=False)
            for transcript, encoding in zip(transcripts, encodings, strict=True):
                yield np.array(encoding.ids, np.int32), within(encoding.offsets, transcript.answers)


def end_tokens(meta: dict) -> list[int]:
    """Those at which the model of a run stops writing."""
    return Template(meta["model"], meta["chat"]).end_tokens() if "chat" in meta else [meta["model"]["end_token"]]


def special_tokens(meta: dict) -> list[int]:
    """Those that it may have to write."""
    if "chat" not in meta:
        return end_tokens(meta)
    source, named = meta["chat"]["template"], meta["chat"]["special_tokens"]
    source += "".join(token for name, token in named.items() if name in source)
    added = pretrained.load_tokenizer(meta["model"]).get_added_tokens_decoder()
    own = [index for index, token in added.items() if token.content.strip() and token.content in source]
    return [meta["model"]["end_token"], *own]


def with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def lacking(message: Message, text: str) -> str:
    """The part of an answer that a template's text does not hold, whatever it did to the white space."""
    for name, field_name in (("text", "content"), ("reasoning", "reasoning")):
        part = message.get(field_name, "").strip()
        if part not in text and "".join(part.split()) not in "".join(text.split()):
            return f"the answer's {name}"
    functions = [call["function"] for call in message.get("tool_calls", [])]
    words = Counter(function["name"] for function in functions)
    for arguments in (function["arguments"] for function in functions):
        words |= Counter(filter(str.isidentifier, json.loads(arguments) if isinstance(arguments, str) else arguments))
    return "a call of a tool" if any(text.count(word) < times for word, times in words.items()) else ""


def left_out(part: str, conversation: Conversation) -> str:
    return (
        f"{conversation.where}: the model's chat template leaves out {part}; "
        "remove that, move it into a content, or give a --model whose template has a place for it"
    )


def written_already(opening: str, answer: str) -> int:
    """How much of an answer the prompt's opening holds, in whole tags and words: <b> shares nothing with <think>."""
    pieces = TAG_OR_WORD.findall(opening)
    shared = common_length(pieces, TAG_OR_WORD.findall(answer[: 2 * len(opening)]))
    return len("".join(pieces[:shared]))


def common_length(one: Sequence[str], other: Sequence[str]) -> int:
    if other[: len(one)] == one:
        return len(one)
    return next((place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))


def within(offsets: list[tuple[int, int]], spans: list[tuple[int, int]]) -> np.ndarray:
    """Which tokens overlap one of the spans of text."""
    starts, ends = np.array(offsets).T
    return np.any([(ends > start) & (starts < end) for start, end in spans], axis=0)
