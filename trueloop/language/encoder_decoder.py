"""An encoder-decoder Transformer on padded token ids, with cached greedy decoding.

Only attention sees the padded rectangle. Every other layer runs on the real tokens alone, which
about halves the work for rows of uneven length. With `static`, all layers run on the rectangle, so that
no shape depends on the tokens and nothing waits for a GPU.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trueloop.text.attention import without_cudnn_attention

PAD, START, END, UNKNOWN = range(4)
NEIGHBOURS = 5  # each source token enters with those around it, which attention is slow to learn to find
Cache = dict[nn.Module, Tensor]  # an attention layer's keys and values so far


class Layout:
    """Where the real tokens of a padded batch are; moves features between the two shapes."""

    def __init__(self, ids: Tensor, static: bool) -> None:
        self.real = ids != PAD
        self.places = None if static else self.real.flatten().nonzero().squeeze(1)  # None keeps the padding too

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self.places is None else flat.index_select(0, self.places)

    def pad(self, packed: Tensor) -> Tensor:
        if self.places is not None:
            packed = packed.new_zeros(self.real.numel(), packed.shape[1]).index_copy_(0, self.places, packed)
        return packed.unflatten(0, self.real.shape)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width, bias=False)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)

    def attend(self, x: Tensor, layout: Layout, keys_values: Tensor, visible: Tensor | None) -> Tensor:
        """`visible` masks the keys. Without it the mask is causal, which also hides padding on the right."""
        padded = (layout.pad(self.query(x)), *keys_values.chunk(2, dim=-1))
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in padded)
        mask = None if visible is None else visible[:, None, None, :]
        causal = visible is None and q.shape[2] > 1  # a lone query is the newest token, and sees all
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal)
        return self.mix(layout.pack(mixed.transpose(1, 2)).flatten(1))


class Block(nn.Module):
    """It has no `forward`, so FSDP gathers it with the whole model and not at each call: when
    decoding, the processes call it different numbers of times."""

    def __init__(self, width: int, heads: int, dropout: float, decoder: bool) -> None:
        super().__init__()
        self.own_norm, self.own = nn.LayerNorm(width), Attention(width, heads)
        if decoder:
            self.cross_norm, self.cross = nn.LayerNorm(width), Attention(width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def mlp(self, x: Tensor) -> Tensor:
        return self.down(self.up(self.mlp_norm(x)).relu_())

    def encode(self, x: Tensor, layout: Layout) -> Tensor:
        normed = self.own_norm(x)
        keys_values = layout.pad(self.own.key_value(normed))
        x = x + self.dropout(self.own.attend(normed, layout, keys_values, layout.real))
        return x + self.dropout(self.mlp(x))

    def decode(self, x: Tensor, layout: Layout, memory: Tensor, source: Layout, cache: Cache) -> Tensor:
        normed = self.own_norm(x)
        newest = layout.pad(self.own.key_value(normed))
        if self.own not in cache:
            cache[self.own], cache[self.cross] = newest, source.pad(self.cross.key_value(memory))
        else:
            cache[self.own] = torch.cat([cache[self.own], newest], dim=1)
        x = x + self.dropout(self.own.attend(normed, layout, cache[self.own], None))
        x = x + self.dropout(self.cross.attend(self.cross_norm(x), layout, cache[self.cross], source.real))
        return x + self.dropout(self.mlp(x))


class EncoderDecoder(nn.Module):
    def __init__(self, sources: int, targets: int, width: int, layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.source_embedding = nn.Embedding(sources, width, padding_idx=PAD)
        self.target_embedding = nn.Embedding(targets, width)
        self.neighbours = nn.Linear(NEIGHBOURS * width, width, bias=False)
        self.encoder = nn.ModuleList(Block(width, heads, dropout, decoder=False) for _ in range(layers))
        self.decoder = nn.ModuleList(Block(width, heads, dropout, decoder=True) for _ in range(layers))
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.head = nn.Linear(width, targets)

    def forward(self, source: Tensor, target: Tensor, static: bool = False) -> Tensor:
        """Next-token logits, row after row, for each real token of `target`; with `static`, for each place."""
        return self.decode(target, *self.encode(source, static), cache={}, position=0)

    def encode(self, source: Tensor, static: bool = False) -> tuple[Tensor, Layout]:
        layout = Layout(source, static)
        embedded = self.source_embedding(source)
        windows = F.pad(embedded, (0, 0, NEIGHBOURS // 2, NEIGHBOURS // 2)).unfold(1, NEIGHBOURS, 1)
        x = layout.pack(add_positions(embedded, 0)) + self.neighbours(layout.pack(windows).flatten(1))
        for block in self.encoder:
            x = cast(Block, block).encode(x, layout)
        return self.encoder_norm(x), layout

    def decode(self, target: Tensor, memory: Tensor, source: Layout, cache: Cache, position: int) -> Tensor:
        layout = Layout(target, static=source.places is None)
        x = layout.pack(add_positions(self.target_embedding(target), position))
        for block in self.decoder:
            x = cast(Block, block).decode(x, layout, memory, source, cache)
        return self.head(self.decoder_norm(x))

    def generate(self, source: Tensor, max_tokens: int, static: bool = False) -> Tensor:
        """Greedy decoding: (rows, max_tokens) ids, with PAD after each row's END."""
        cache: Cache = {}
        output = source.new_full((len(source), max_tokens), PAD)
        token = source.new_full((len(source), 1), START)
        with without_cudnn_attention():
            memory, layout = self.encode(source, static)
            for position in range(max_tokens):
                unfinished = token[:, 0] != PAD
                if not static and not unfinished.any():
                    break
                logits = self.decode(token, memory, layout, cache, position)
                likeliest = logits[:, END:].argmax(dim=1) + END  # never PAD or START
                if static:
                    output[:, position] = likeliest.masked_fill(~unfinished, PAD)
                else:
                    output[unfinished, position] = likeliest
                token = output[:, position, None]
                token = token.masked_fill(token == END, PAD)
        return output


def add_positions(x: Tensor, first: int) -> Tensor:
    """Sinusoids rather than a learned table, so an input may be longer than any seen in training."""
    length, width = x.shape[1:]
    rates = torch.pow(1000, -torch.linspace(0, 1, width // 2, device=x.device))
    angles = torch.arange(first, first + length, device=x.device)[:, None] * rates
    return x + 2 * torch.cat([angles.sin(), angles.cos()], dim=1).to(x.dtype)
