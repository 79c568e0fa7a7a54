"""What a simulator logs for its whole batch in `info["log"]`, such as the terms of its reward."""

import collections
import math
import numbers
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from covey.actors.envs.arrays import is_tensor
from covey.common.metrics import Tally


class BatchMeans:
    """Tensors are read back by `take`, all at once."""

    def __init__(self) -> None:
        self._means: dict[str, list[Any]] = collections.defaultdict(list)

    def add(self, info: Mapping[str, Any]) -> None:
        for key, value in info["log"].items() if isinstance(info.get("log"), Mapping) else ():
            means = self._means[f"env/{str(key).strip('/')}"]
            if is_tensor(value):
                means.append(value.detach().float().mean())
            elif isinstance(value, numbers.Real) or (hasattr(value, "dtype") and value.dtype.kind in "biuf"):
                means.append(float(np.mean(value)) if np.size(value) else math.nan)

    def take(self) -> Tally:
        means, self._means = self._means, collections.defaultdict(list)
        tensors = [mean for own in means.values() for mean in own if is_tensor(mean)]
        device = max((tensor.device for tensor in tensors), key=lambda one: one.type != "cpu", default=None)
        read = iter(
            sys.modules["torch"].stack([one.to(device) for one in tensors]).tolist() if tensors else ()
        )
        tally: Tally = {}
        for tag, own in means.items():
            values = [next(read) if is_tensor(mean) else mean for mean in own]
            if finite := list(filter(math.isfinite, values)):  # The mean over no envs is NaN.
                tally[tag] = math.fsum(finite), len(finite)
        return tally
