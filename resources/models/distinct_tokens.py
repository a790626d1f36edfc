"""Computing once the tokens that a batch's prompts have in common.

In a causal model, prompts that begin alike have the same states until they differ. Scenes mostly do, so the layers
that work on one token at a time, where nearly all the time goes, are given only the distinct ones, and no padding.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn


class Distinct(NamedTuple):
    """Positions count along a (prompts, tokens) batch, row by row."""

    positions: Tensor  # (distinct,) those to compute
    sources: Tensor  # (prompts, tokens) which of those each position equals; any, where it doesn't matter

    @classmethod
    def among(cls, rows: Sequence[Sequence[int]], wanted: Sequence[range], device: torch.device) -> Self:
        """`wanted` are each row's tokens that matter."""
        width = max(map(len, rows))
        prefixes: dict[tuple[int, int], int] = {}  # numbered, by the number of their own prefix and their last token
        found: dict[int, int] = {}
        positions: list[int] = []
        sources = [[0] * width for _ in rows]
        for row, tokens in enumerate(rows):
            prefix = -1
            for column, token in enumerate(tokens):
                prefix = prefixes.setdefault((prefix, token), len(prefixes))
                if column in wanted[row]:
                    if prefix not in found:
                        found[prefix] = len(positions)
                        positions.append(row * width + column)
                    sources[row][column] = found[prefix]
        return cls(torch.tensor(positions, device=device), torch.tensor(sources, device=device))


@contextmanager
def computing_once(layers: Sequence[nn.Module], everywhere: Distinct, at_the_end: Distinct) -> Iterator[None]:
    """No token reads the output of the last layer's feed-forward block, so that is needed only `at_the_end`."""
    with ExitStack() as hooks:
        for layer in layers:
            for name, part in layer.named_children():
                if name == "mlp" and _is_plain(part):
                    _narrow(hooks, part, at_the_end if layer is layers[-1] else everywhere)
                else:
                    for linear in (module for module in part.modules() if type(module) is nn.Linear):
                        _narrow(hooks, linear, everywhere)
        yield


def _is_plain(feed_forward: nn.Module) -> bool:
    """Linear maps and activations alone, with no router and no convolution over tokens."""
    return all(type(part) is nn.Linear or not list(part.parameters()) for part in feed_forward.children())


def _narrow(hooks: ExitStack, module: nn.Module, distinct: Distinct) -> None:
    is_narrowed = False

    def gather(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Tensor] | None:
        nonlocal is_narrowed
        is_narrowed = len(inputs) == 1 and inputs[0].shape[:-1] == distinct.sources.shape
        return (inputs[0].flatten(0, 1).index_select(0, distinct.positions)[None],) if is_narrowed else None

    def scatter(_: nn.Module, __: Any, output: Tensor) -> Tensor | None:
        return nn.functional.embedding(distinct.sources, output[0]) if is_narrowed else None

    hooks.enter_context(module.register_forward_pre_hook(gather))
    hooks.enter_context(module.register_forward_hook(scatter))
