"""A minibatch's gradient as the sum of its parts', in a fixed order, wherever each part is computed.

Every learner process runs the whole algorithm on the same data, so statistics over a round are global. Only
the gradients of the parts are shared out.
"""

import itertools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from covey.actors.policies.policy import Tensors
from covey.common.seeding import Globals
from covey.common.state import State
from covey.learners.losses import Cut, Loss
from covey.learners.update.closures import replace_tensors, tensors_of

log = logging.getLogger("covey")

GRADIENT, BUFFER = "the gradient", "the buffer "
"""Names among a part's results, beside those of the loss's outputs."""
SUM, MEAN, ROWS, FIRST = "sum", "mean", "rows", "first"
"""How the parts' results make the whole's."""
TOLERANCE = 1e-4

Compute = Callable[[tuple[Any, ...]], Tensors]
"""From a loss's arguments to its gradient and its outputs."""


class Peers(Protocol):
    """The learner processes of a run."""

    rank: int
    size: int

    def gather(self, own: Tensor) -> list[Tensor]:
        """Each one's tensor, by rank. All have one shape."""


class Job(NamedTuple):
    """One minibatch, and how to differentiate it."""

    name: str
    """Of its optimizer."""
    loss: Loss
    batch: tuple[Any, ...]
    compute: Compute
    compute_eagerly: Compute
    buffers: Sequence[Tensor] | None
    """Those that a pass may change. None if only covey's code runs, which changes none and draws nothing."""


def _first_size(*batch: Any) -> int:
    return next((len(tensor) for tensor in tensors_of(batch) if tensor.ndim), 0)


def _first_rows(span: slice, *batch: Any) -> Any:
    size = _first_size(*batch)
    return replace_tensors(
        batch, (one[span] if one.shape[:1] == (size,) else one for one in tensors_of(batch))
    )


_BY_ROWS = Cut(_first_size, _first_rows)


class _WithoutNoise(TorchFunctionMode):
    """Every row gets the same draws, so that a loss with noise gives the same whole and in parts."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.startswith("dropout"):
            return args[0]
        result = func(*args, **(kwargs or {}))
        is_draw = name in ("randn", "randn_like", "rand", "rand_like", "normal_", "uniform_")
        return result.fill_(0.5) if is_draw else result


def _tried(job: Job, batch: tuple[Any, ...]) -> Tensors:
    with _WithoutNoise():
        return _apart(job, job.compute_eagerly, batch, 0)


class Parts:
    def __init__(self, count: int, peers: Peers | None) -> None:
        self._count, self._peers = count, peers
        self._rules: dict[str, dict[str, str]] = {}
        """For each loss that has no cut of its own, what a trial has found. Empty if it stays whole."""
        self._calls: dict[str, int] = {}

    def results(self, job: Job, cut: Cut | None) -> Tensors:
        """The whole minibatch's gradient and outputs."""
        size = (cut or _BY_ROWS).size(*job.batch)
        count = min(self._count, max(1, size // 2)) if job.buffers else self._count  # Batch norm needs two.
        ends = sorted({size * index // count for index in range(count + 1)})
        spans = list(itertools.starmap(slice, itertools.pairwise(ends)))
        rules = None if cut or len(spans) < 2 else self._rules_by_trial(job, spans)
        if len(spans) < 2 or rules == {}:
            return job.compute(job.batch)
        rank, size = (self._peers.rank, self._peers.size) if self._peers else (0, 1)
        seed = 0 if job.buffers is None else int(torch.randint(2**30, ()))
        own = [
            _apart(job, job.compute, (cut or _BY_ROWS).take(spans[index], *job.batch), seed + index)
            for index in range(len(spans))[rank::size] or [0]  # One with no part still needs the layout.
        ]
        rules = {name: _rule(name, result, rules) for name, result in own[0].items()}
        parts = _exchanged(self._peers, own, rules, spans) if self._peers else own
        whole = {name: _joined([part[name] for part in parts], rule, spans) for name, rule in rules.items()}
        for index, buffer in enumerate(job.buffers or ()):
            buffer.copy_(whole.pop(f"{BUFFER}{index}"))
        return whole

    def _rules_by_trial(self, job: Job, spans: Sequence[slice]) -> dict[str, str]:
        """A loss may sum over its rows or average them, or need them all at once. So it is computed both
        ways, in its calls 1, 2, 4, 8 and so on.
        """
        name = getattr(getattr(job.loss, "func", job.loss), "__qualname__", type(job.loss).__name__)
        key = f"{job.name}: {name}"
        self._calls[key] = self._calls.get(key, 0) + 1
        if key in self._rules and not (self._rules[key] and self._calls[key].bit_count() == 1):
            return self._rules[key]
        whole = _tried(job, job.batch)
        if not 0 < whole[GRADIENT].norm() < torch.inf:  # It would fit any rule, or none.
            return {}
        try:
            parts = [_tried(job, _first_rows(span, *job.batch)) for span in spans]
            rules, obstacle = (
                _fitting_rules(whole, parts, spans),
                "their gradients do not add up to the whole's",
            )
        except Exception as error:
            rules, obstacle = {}, f"a part raised {error!r}"
        if not rules:
            log.warning(
                "Every learner computes all of %s, since it was cut into rows and %s. Give step a cut=.",
                *(name, obstacle),
            )
        self._rules[key] = rules
        return rules

    def get_state(self) -> State:
        return {"trials": json.dumps([self._rules, self._calls])}

    def set_state(self, state: State) -> None:
        self._rules, self._calls = json.loads(state["trials"])


def _apart(job: Job, compute: Compute, batch: tuple[Any, ...], seed: int) -> Tensors:
    """With its own random draws, and from the same buffers as every other part."""
    before = [buffer.clone() for buffer in job.buffers or ()]
    with nullcontext() if job.buffers is None else Globals(seed, torch.get_num_threads()).active():
        results = compute(batch)
    for index, (buffer, earlier) in enumerate(zip(job.buffers or (), before, strict=True)):
        results[f"{BUFFER}{index}"] = buffer.clone()
        buffer.copy_(earlier)
    return results


def _rule(name: str, result: Tensor, tried: Mapping[str, str] | None) -> str:
    if name.startswith(BUFFER):
        return FIRST
    if tried is not None:
        return tried.get(name, FIRST)
    return ROWS if result.ndim and name != GRADIENT else SUM


def _joined(results: Sequence[Tensor], rule: str, spans: Sequence[slice]) -> Tensor:
    if rule == ROWS:
        return torch.cat(list(results))
    if rule == MEAN:
        shares = ((span.stop - span.start) / spans[-1].stop for span in spans)
        results = [result * share for result, share in zip(results, shares, strict=True)]
    return results[0] if rule == FIRST else sum(results[1:], results[0])


def _fitting_rules(whole: Tensors, parts: Sequence[Tensors], spans: Sequence[slice]) -> dict[str, str]:
    """Empty if none gives the gradient. An output that none gives, such as a maximum, is the first part's."""
    rules = {}
    for name, expected in whole.items():
        results = [part[name].double() for part in parts]
        if name.startswith(BUFFER) or not results[0].numel():
            continue
        if results[0].shape != expected.shape:
            is_by_row = all(
                one.shape == expected[span].shape for one, span in zip(results, spans, strict=True)
            )
            rules[name] = ROWS if is_by_row else FIRST
            continue
        limit = TOLERANCE * sum(result.norm() for result in results)
        order = (MEAN, SUM) if rules.get(GRADIENT, MEAN) == MEAN else (SUM, MEAN)  # Zeros fit both.
        fitting = (rule for rule in order if (_joined(results, rule, spans) - expected).norm() <= limit)
        rules[name] = next(fitting, FIRST)
    return {} if rules[GRADIENT] == FIRST else rules


def _exchanged(
    peers: Peers, own: Sequence[Tensors], rules: Mapping[str, str], spans: Sequence[slice]
) -> list[Tensors]:
    """Every part's results. Process r has computed the parts r, r + size and so on."""
    longest = max(span.stop - span.start for span in spans)
    blank = {
        name: one.new_zeros(longest, *one.shape[1:]) if rules[name] == ROWS else one
        for name, one in own[0].items()
    }
    sizes = [one.nbytes for one in blank.values()]
    starts = [0, *itertools.accumulate(-(-size // 8) * 8 for size in sizes)]

    def views(row: Tensor, span: slice) -> Tensors:
        whole = (
            row[start : start + one.nbytes].view(one.dtype).view(one.shape)
            for one, start in zip(blank.values(), starts, strict=False)
        )
        return {
            name: one[: span.stop - span.start] if rules[name] == ROWS else one
            for name, one in zip(blank, whole, strict=True)
        }

    rows = blank[GRADIENT].new_zeros(-(-len(spans) // peers.size), starts[-1], dtype=torch.uint8)
    for row, results, span in zip(rows, own, spans[peers.rank :: peers.size], strict=False):
        for name, view in views(row, span).items():
            view.copy_(results[name])
    gathered = peers.gather(rows)
    return [
        views(gathered[index % peers.size][index // peers.size], span) for index, span in enumerate(spans)
    ]
