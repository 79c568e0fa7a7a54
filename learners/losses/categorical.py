"""A return's distribution as chances of fixed values, its atoms (Bellemare et al., 2017).

The atoms are evenly spaced where normalized returns mostly lie, and ever further apart beyond. So one set
serves every task, and a rare reward keeps its size.
"""

import math

import torch
from torch import Tensor

ATOMS, EVEN_ATOMS = 80, 56
SPACING, REACH = 0.17, 1_000
"""Between the even atoms, and to the last one, in standard deviations of the discounted return."""
_MIDDLE, _LAST_EVEN = (ATOMS - 1) / 2, (EVEN_ATOMS - 1) / 2
_EDGE = _LAST_EVEN * SPACING
_GROWTH = math.log(REACH / _EDGE) / (_MIDDLE - _LAST_EVEN)


def atoms() -> Tensor:
    places = torch.arange(ATOMS, dtype=torch.float64) - _MIDDLE
    beyond = (places.abs() - _LAST_EVEN).clamp_min(0)
    return (SPACING * places.clamp(-_LAST_EVEN, _LAST_EVEN) * (_GROWTH * beyond).exp()).float()


def first_logits() -> Tensor:
    """A start in which the far atoms are too unlikely to sway the mean."""
    return -3 * (atoms().abs() / _EDGE).clamp_min(1).log()


def projected(values: Tensor, chances: Tensor, atoms: Tensor) -> Tensor:
    """The chances of the atoms, with the same mean as `chances` of `values`. All are [rows, atoms].

    Each value's chance is shared between the two atoms around it.
    """
    values = values.clamp(-REACH, REACH)
    beyond = (values.abs() / _EDGE).clamp_min(1).log() / _GROWTH
    place = _MIDDLE + values.clamp(-_EDGE, _EDGE) / SPACING + values.sign() * beyond
    below = place.nan_to_num().clamp(0, ATOMS - 2).long()
    low, high = atoms[below], atoms[below + 1]
    upper = chances * ((values - low) / (high - low)).clamp(0, 1)
    return torch.zeros_like(chances).scatter_add(1, below, chances - upper).scatter_add(1, below + 1, upper)


def cross_entropy(logits: Tensor, chances: Tensor) -> Tensor:
    """Of each row, from [rows, atoms]."""
    return -(chances * logits.log_softmax(1)).sum(1)
