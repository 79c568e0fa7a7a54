"""Action distributions as bare tensor arithmetic, driven by explicit noise."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from covey.actors.spaces.actions import Actions, Choices, Continuous

ILLEGAL = -1e9
"""The logit of an illegal action. It is finite, so that probability times log-probability is 0."""


class Categorical(nn.Module):
    """Independent choices. The logits of all dimensions lie side by side, as the mask does."""

    grid: Tensor
    padding: Tensor

    def __init__(self, choices: Choices) -> None:
        super().__init__()
        sizes = choices.sizes
        self._is_single = len(sizes) == 1
        column = np.arange(sizes.max())
        grid = choices.offsets[:, None] + np.minimum(column, sizes[:, None] - 1)
        self.register_buffer("grid", torch.tensor(grid), persistent=False)
        self.register_buffer("padding", torch.tensor(column >= sizes[:, None]), persistent=False)

    def _by_dimension(self, flat: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None:
            flat = torch.where(mask, flat, ILLEGAL)
        if self._is_single:
            return flat
        # Plain indexing would export as a GatherND, which tract cannot load.
        rows = flat.index_select(1, self.grid.flatten()).reshape(-1, *self.grid.shape)
        return rows.masked_fill(self.padding, ILLEGAL)

    def _total(self, values: Tensor) -> Tensor:
        return values if self._is_single else values.sum(1)

    def perturbation(self, normal: Tensor) -> Tensor:
        """Gumbel noise: the largest perturbed logit is then a sample."""
        gumbel: Tensor = -torch.log(-torch.special.log_ndtr(normal))
        return gumbel

    def sample(self, logits: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        action = self._by_dimension(logits + noise, mask).argmax(-1)
        return action, self._pick(self._by_dimension(logits, mask).log_softmax(-1), action)

    def _pick(self, log_probs: Tensor, action: Tensor) -> Tensor:
        return self._total(log_probs.gather(-1, action.unsqueeze(-1)).squeeze(-1))

    def assess(self, logits: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self._by_dimension(logits, mask).log_softmax(-1)
        return self._pick(log_probs, action), -self._total((log_probs.exp() * log_probs).sum(-1))


class Gaussian(nn.Module):
    """A diagonal Gaussian whose learned spread does not depend on the observation."""

    def __init__(self, size: int, initial_std: float) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((size,), math.log(initial_std)))

    def perturbation(self, normal: Tensor) -> Tensor:
        return normal

    def _log_prob(self, standardized: Tensor) -> Tensor:
        return -(0.5 * standardized.square() + self.log_std + 0.5 * math.log(2 * math.pi)).sum(-1)

    def sample(self, mean: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        return mean + self.log_std.exp() * noise, self._log_prob(noise)

    def assess(self, mean: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        entropy = (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()
        return self._log_prob((action - mean) / self.log_std.exp()), entropy.expand(mean.shape[0])


class Product(nn.Module):
    """Independent choices and amounts, which lie side by side as in `Composite`: the choices first."""

    def __init__(self, actions: Actions, initial_std: float) -> None:
        super().__init__()
        choices = actions.choices
        self._logits, self._indices = (choices.size, choices.width) if choices else (0, 0)
        means = actions.size - self._logits
        self.categorical = Categorical(choices) if choices else None
        self.gaussian = Gaussian(means, initial_std) if means else None

    def _factors(self) -> Iterator[tuple[Categorical | Gaussian, slice]]:
        """Each with its share of the outputs and the noise."""
        if self.categorical is not None:
            yield self.categorical, slice(self._logits)
        if self.gaussian is not None:
            yield self.gaussian, slice(self._logits, None)

    @property
    def log_std(self) -> Tensor | None:
        return None if self.gaussian is None else self.gaussian.log_std

    def perturbation(self, normal: Tensor) -> Tensor:
        return torch.cat([factor.perturbation(normal[..., span]) for factor, span in self._factors()], -1)

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        actions, log_probs = zip(
            *(factor.sample(outputs[:, span], mask, noise[:, span]) for factor, span in self._factors()),
            strict=True,
        )
        columns = [action.unsqueeze(1) if action.ndim == 1 else action for action in actions]
        return torch.cat([column.float() for column in columns], 1), functools.reduce(torch.add, log_probs)

    def assess(self, outputs: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        indices = (action[:, 0] if self._indices == 1 else action[:, : self._indices]).long()
        own = {self.categorical: indices, self.gaussian: action[:, self._indices :]}
        log_probs, entropies = zip(
            *(factor.assess(outputs[:, span], mask, own[factor]) for factor, span in self._factors()),
            strict=True,
        )
        return functools.reduce(torch.add, log_probs), functools.reduce(torch.add, entropies)


def distribution_of(actions: Actions, initial_std: float) -> Categorical | Gaussian | Product:
    if isinstance(actions, Choices):
        return Categorical(actions)
    if isinstance(actions, Continuous):
        return Gaussian(actions.size, initial_std)
    return Product(actions, initial_std)
