"""What the GPT in train.py leans on: reading and caching text, cutting it into rows, and sampling."""

from trueloop.base.text_options import TextOptions
from trueloop.text.sampling import sample
from trueloop.text.tokens import load_tokens, vocabulary_size
from trueloop.text.windows import Windows

__all__ = ["TextOptions", "Windows", "load_tokens", "sample", "vocabulary_size"]
