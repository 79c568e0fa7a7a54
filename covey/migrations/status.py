"""What `status.json` lacks in a run of an earlier release."""

from collections.abc import Callable, Mapping
from typing import Any


def upgraded_status(status: dict[str, Any], evaluations: Callable[[], Mapping[int, float]]) -> dict[str, Any]:
    """Covey 0.1.0 noted neither the wall time nor the best return. `evaluations` gives returns by step."""
    if "wall_time" in status or not (returns := evaluations()):
        return status
    steps = max(sorted(returns, reverse=True), key=returns.__getitem__)
    return status | {"best_return": returns[steps], "best_steps": steps}
