"""Conversations as tokens, through a model's chat template, with the loss on the assistant's answers alone."""

import datetime
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trueloop.language import pretrained
from trueloop.language.conversations import Conversation
from trueloop.messages import log
from trueloop.optional import require

PLAIN_TEMPLATE = (  # for a model that brings none
    "{{ bos_token if bos_token and bos_token != eos_token }}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)
TODAY = datetime.date(2025, 1, 1)  # for templates that print the date: with the real one, no run could resume tomorrow
DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
MARK = "3f9c1e"  # a message's content that no template holds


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


class Template:
    def __init__(self, model: dict[str, Any], chat: dict[str, Any]) -> None:
        """From what `pretrained.describe` and `describe` gave."""
        self.tokenizer = pretrained.load_tokenizer(model)
        template = DATE_CALL.sub(lambda call: repr(TODAY.strftime(call[2])), chat["template"])
        self.renderer = require("transformers").PreTrainedTokenizerFast(
            tokenizer_object=self.tokenizer, chat_template=template, **chat["special_tokens"]
        )
        self.end_of_text = chat["special_tokens"]["eos_token"]
        self.end_of_turn = self.find_end_of_turn()

    def find_end_of_turn(self) -> str:
        """The first special token after an answer, or "" if the template has none."""
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARK}]
        text = self.text_of(Conversation(exchange, "a plain question and answer"), 2, asking=False)
        _, found, after = text.rpartition(MARK)
        if not found:  # as some do that are written for images
            raise ValueError("the model's chat template leaves out an answer in plain text; give another --model")
        added = [token.content for token in self.tokenizer.get_added_tokens_decoder().values()]
        return min((token for token in added if token.strip() and token in after), key=after.index, default="")

    def end_tokens(self) -> list[int]:
        tokens = dict.fromkeys([self.end_of_turn or self.end_of_text, self.end_of_text])
        return [self.tokenizer.token_to_id(token) for token in tokens]

    def text_of(self, conversation: Conversation, turns: int, asking: bool) -> str:
        """The first turns, and if `asking` the opening of an answer. transformers renders it in Jinja's sandbox."""
        try:
            return self.renderer.apply_chat_template(
                conversation.messages[:turns], tools=conversation.tools, add_generation_prompt=asking, tokenize=False
            )
        except Exception as error:  # whatever the template raises
            raise ValueError(f"{conversation.where}: the model's chat template refuses this ({error})") from None

    def prompt(self, conversation: Conversation) -> list[int]:
        """The tokens after which the model answers."""
        text = self.text_of(conversation, len(conversation.messages), asking=True)
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def transcripts(self, conversation: Conversation) -> list[Transcript]:
        """One, unless the template rewrites earlier turns: each answer follows the very text that would prompt it."""
        transcripts: list[Transcript] = []
        for turn in conversation.answer_turns():
            prompt = self.text_of(conversation, turn, asking=True)
            answered = self.text_of(conversation, turn + 1, asking=False)
            start = common_length(prompt, answered)
            text = answered[:start] + self.through_end_token(answered[start:])
            if not transcripts or not text[:start].startswith(transcripts[-1].text):
                transcripts.append(Transcript())
            transcripts[-1].text = text
            transcripts[-1].answers.append((start, len(text)))
        return transcripts

    def through_end_token(self, answer: str) -> str:
        """The model never writes what follows that token, such as a line break."""
        if self.end_of_turn and self.end_of_turn in answer:
            return answer[: answer.rindex(self.end_of_turn) + len(self.end_of_turn)]
        if any(answer.rstrip().endswith(token) for token in self.renderer.added_tokens_encoder if token.strip()):
            return answer.rstrip()  # a call of a tool may have a token of its own
        return answer + self.end_of_text

    def rows(self, conversations: list[Conversation]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids of each row, and which of them carry loss."""
        for start in range(0, len(conversations), pretrained.TEXTS_AT_ONCE):
            batch = conversations[start : start + pretrained.TEXTS_AT_ONCE]
            transcripts = [transcript for each in batch for transcript in self.transcripts(each)]
            encodings = self.tokenizer.encode_batch([each.text for each in transcripts], add_special_tokens=False)
            for transcript, encoding in zip(transcripts, encodings, strict=True):
                yield np.array(encoding.ids, np.int32), within(encoding.offsets, transcript.answers)


def common_length(one: str, other: str) -> int:
    if other.startswith(one):
        return len(one)
    return next((place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))


def within(offsets: list[tuple[int, int]], spans: list[tuple[int, int]]) -> np.ndarray:
    """Which tokens overlap one of the spans of text."""
    starts, ends = np.array(offsets).T
    return np.any([(ends > start) & (starts < end) for start, end in spans], axis=0)
