"""A causal transformer in GPT-2's layout. Torch's own draws its dropout in a way that a population cannot repeat."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from offline_rl._core.random import Random
from offline_rl.nets.mlp import ACTIVATIONS

WEIGHT_STD = 0.02
_MASKED = -1e9


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, activation: str) -> None:
        super().__init__()
        self.heads = heads
        self.activation = ACTIVATIONS[activation]
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.mix = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)  # A bias would cancel in the softmax.
        self.widen = nn.Linear(width, 4 * width)
        self.narrow = nn.Linear(4 * width, width)
        for layer in (self.query, self.key, self.value, self.mix, self.widen, self.narrow):
            nn.init.normal_(layer.weight, std=WEIGHT_STD)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def forward(self, tokens: Tensor, wanted: slice, bias: Tensor, drop: Callable[[Tensor], Tensor]) -> Tensor:
        tokens = tokens[:, wanted] + drop(self._attended(self.attention_norm(tokens), wanted, bias, drop))
        hidden = self.activation(self.widen(self.mlp_norm(tokens).flatten(0, 1)))
        return tokens + drop(self.narrow(hidden)).view_as(tokens)

    def _attended(self, normal: Tensor, wanted: slice, bias: Tensor, drop: Callable[[Tensor], Tensor]) -> Tensor:
        def attend(*parts: Tensor) -> Tensor:
            query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
            attention = bias[..., wanted, :].add(query @ key.mT, alpha=key.shape[-1] ** -0.5).softmax(dim=-1)
            return (drop(attention) @ value).transpose(1, 2).flatten(2)

        asking = normal[:, wanted].contiguous()
        if self.heads > 1:
            return self.mix(attend(self.query(asking), self.key(normal), self.value(normal)))
        # With one head the four matrices are two pairs in a row, and each pair is cheaper to multiply first.
        query = linear(asking, self.key.weight.T @ self.query.weight, self.query.bias @ self.key.weight)
        value = linear(normal, self.mix.weight @ self.value.weight, self.mix.weight @ self.value.bias)
        return attend(query, normal, value) + self.mix.bias


class Transformer(nn.Module):
    def __init__(self, width: int, blocks: int, heads: int, activation: str, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.first_norm = nn.LayerNorm(width)
        self.last_norm = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(_Block(width, heads, activation) for _ in range(blocks))

    def forward(
        self, tokens: Tensor, wanted: slice, random: Random | None = None, real: Tensor | None = None
    ) -> Tensor:
        """tokens [B, T, width] -> the `wanted` ones' outputs, which are all that the last block computes.

        With `random` there is dropout. No token attends to one that `real` [B, T] marks as padding.
        """

        def drop(values: Tensor) -> Tensor:
            return values * random.dropout(self.dropout, *values.shape) if random and self.dropout else values

        places = torch.arange(tokens.shape[1], device=tokens.device)
        seen = places <= places[:, None]
        if real is not None:
            seen = seen & real[:, None, None]
        bias = (~seen).to(tokens.dtype) * _MASKED
        tokens = drop(self.first_norm(tokens))
        for block in self.blocks:
            tokens = block(tokens, wanted if block is self.blocks[-1] else slice(None), bias, drop)
        return self.last_norm(tokens)
