"""The summed next-token loss of a Hugging Face causal model, on rows that are padded on the right.

`padded_loss` runs the rectangle as it is, which suits a GPU. `packed_loss` gives the same sum for less arithmetic:
it leaves out the padding, reads once the opening that all rows share, such as a system prompt, and makes logits
only where there is a target.
"""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trueloop.language import pretrained
from trueloop.text.windows import IGNORED

# In these, tokens meet only in attention, and a token's place is only its position id. The tests try each.
PLAIN_DECODERS = {"gemma", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "olmo2"}
PLAIN_DECODERS |= {"phi", "phi3", "qwen2", "qwen3", "smollm3"}
PACK_TOKENS = 512  # attention costs the square of a pack's length


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum")


def padded_loss(model: Any, inputs: Tensor, targets: Tensor) -> Tensor:
    """No mask is needed, since no token sees the padding after it."""
    if torch.compiler.is_compiling() or not pretrained.is_among(model, PLAIN_DECODERS):
        return summed_loss(model(input_ids=inputs, use_cache=False).logits, targets)
    # Given ids and no cache, transformers would wait for the device to look for padding and for packed rows.
    embedded = model.get_input_embeddings()(inputs)
    return summed_loss(model(inputs_embeds=embedded, use_cache=False, **empty_cache()).logits, targets)


@functools.cache
def empty_cache() -> dict[str, Any]:
    """A cache that keeps nothing, under the keyword of this release of transformers."""
    from transformers import DynamicCache, LlamaModel

    class EmptyCache(DynamicCache):
        def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            return key_states, value_states

    keyword = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
    return {keyword: EmptyCache()}


def gains_from_packing(model: Any, targets: Tensor) -> bool:
    window = getattr(model.config, "sliding_window", None)
    if window and targets.shape[1] > window:  # a pack's mask would replace the window
        return False
    return pretrained.is_among(model, PLAIN_DECODERS) and bool((targets == IGNORED).any())


def packed_loss(model: Any, inputs: Tensor, targets: Tensor) -> Tensor:
    places = torch.arange(inputs.shape[1])
    lengths = (places * (targets != IGNORED)).amax(dim=1) + 1
    shared = shared_opening(inputs, targets)
    packs = cut_into_packs((lengths - shared).tolist(), max(PACK_TOKENS, shared))
    losses = [loss_of_pack(model, inputs[rows], targets[rows], lengths[rows], shared) for rows in packs]
    return torch.stack(losses).sum()


def shared_opening(inputs: Tensor, targets: Tensor) -> int:
    """How many of the first tokens are the same in all rows, and have no target."""
    common = ((inputs == inputs[0]) & (targets == IGNORED)).all(dim=0)
    return int(common.cumprod(dim=0).sum())


def cut_into_packs(lengths: list[int], most_tokens: int) -> list[list[int]]:
    packs: list[list[int]] = []
    room = 0
    for row, length in enumerate(lengths):
        if not packs or length > room:
            packs.append([])
            room = most_tokens
        packs[-1].append(row)
        room -= length
    return packs


def loss_of_pack(model: Any, inputs: Tensor, targets: Tensor, lengths: Tensor, shared: int) -> Tensor:
    """The rows end to end in one sequence. Each sees itself, and the opening, which only the first row brings."""
    kept = torch.arange(inputs.shape[1]) < lengths[:, None]
    kept[1:, :shared] = False
    rows, positions = kept.nonzero(as_tuple=True)
    visible = ((rows[:, None] == rows) | (positions < shared)).tril()
    scored = (targets[kept] != IGNORED).nonzero().squeeze(1)
    logits = model(
        input_ids=inputs[kept][None],
        position_ids=positions[None],
        attention_mask=visible[None, None] if len(inputs) > 1 else None,
        logits_to_keep=scored,
        use_cache=False,
    ).logits
    return summed_loss(logits, targets[kept][scored])
