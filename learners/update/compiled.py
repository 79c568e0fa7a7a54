"""The update of any loss as one graph: forward, backward, clipping and Adam.

What cannot be compiled is said once, and from then on every update is eager. That choice is part of the
learner's state, since the two ways differ in their last bits.
"""

import logging
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from covey.actors.policies.policy import Policy, Tensors
from covey.common.state import State
from covey.learners.algorithm import Algorithm
from covey.learners.losses import Loss
from covey.learners.update import graphs
from covey.learners.update.adam import Adam
from covey.learners.update.captured import identity, reachable, signature

log = logging.getLogger("covey")

MAX_GRAPHS = 4


class _Unfit(Exception):
    """Why a loss cannot be one fixed graph."""


@dataclass
class _Compiled:
    trace: graphs.Trace
    run: graphs.Graph
    names: list[str]
    captured: dict[Any, Any]


class _Calling(nn.Module):
    """`functional_call` swaps a module's tensors only around its `forward`."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, loss: Loss, batch: tuple[Any, ...]) -> tuple[Tensor, Tensors]:
        return loss(*batch)


class CompiledUpdates:
    def __init__(self, policy: Policy, adam: Adam, settings: Algorithm, owner: object) -> None:
        self._unwatched = {id(policy), id(settings), id(owner)}
        self._calling, self._adam, self._settings = _Calling(policy), adam, settings
        self._rate, self._rate_value = adam.step.clone(), 0.0
        self._compiled: dict[Any, _Compiled] = {}
        self._kinds: list[str] = []
        """Each kind of call so far in the run. Unlike `_compiled`, it outlives a resume."""
        self._is_off = False
        self._checked: set[Any] = set()
        self.inexact_reason: str | None = None
        """Why the run is no longer exact, if it is not."""

    def step(self, loss: Loss, batch: tuple[Any, ...], rate: float) -> Tensors | None:
        """None if this update has to be made eagerly."""
        if self._is_off:
            return None
        tensors: list[Tensor] = []
        key = (identity(loss), signature(batch, tensors))
        if self._rate.is_cuda:  # A CUDA graph would keep the first value of a tensor that is on the host.
            tensors = [tensor.to(self._rate.device, non_blocking=True) for tensor in tensors]
        if key not in self._checked:
            try:
                self._prepare(key, loss, batch, tensors)
            except Exception as error:  # If the loss itself is at fault, the eager update raises it again.
                reason = str(error).strip().partition("\n")[0] or type(error).__name__
                log.warning("The update cannot be compiled, so training goes on eagerly: %s", reason)
                log.debug("Compiling failed.", exc_info=True)
                self._is_off = True
                return None
            self._checked.add(key)
        if rate != self._rate_value:
            self._rate_value = rate
            self._rate.fill_(rate)
        compiled = self._compiled[key]
        return dict(zip(compiled.names, compiled.run(tensors), strict=True))

    def finish_round(self) -> None:
        self._checked.clear()

    def _prepare(self, key: Any, loss: Loss, batch: tuple[Any, ...], tensors: list[Tensor]) -> None:
        if key in self._compiled:
            self._require_unchanged(self._compiled[key], loss, batch, tensors)
            return
        kind = f"{getattr(loss, '__qualname__', '')}{[tuple(tensor.shape) for tensor in tensors]}"
        if not tensors:
            raise _Unfit("it is given no tensors. Pass the batch to step, after the loss.")
        if kind in self._kinds and len(self._compiled) < len(self._kinds):
            self.inexact_reason = "an update that was compiled before could not be compiled again"
        self._kinds += [kind] * (kind not in self._kinds)
        if max(len(self._kinds), len(self._compiled) + 1) > MAX_GRAPHS:
            raise _Unfit(
                "its arguments keep changing. Give it tensors of fixed shapes, padded with weights of 0."
            )
        started = time.perf_counter()
        graphs.require_compiler()
        trace, names = self._trace(loss, batch, tensors)
        run = graphs.compile_graph(trace, tensors)
        self.inexact_reason = None
        self._compiled[key] = _Compiled(trace, run, names, self._captured(loss))
        log.info("Compiled the update in %.0f s.", time.perf_counter() - started)

    def _trace(
        self, loss: Loss, batch: tuple[Any, ...], tensors: list[Tensor]
    ) -> tuple[graphs.Trace, list[str]]:
        trained = {name: tensor for name, tensor in self._calling.named_parameters() if tensor.requires_grad}
        buffers, names = dict(self._calling.named_buffers()), list[str]()
        state = [*self._adam, self._rate, *buffers.values()]

        def update(*arguments: Tensor) -> list[Tensor]:
            given = iter(arguments)
            adam, rate = Adam(*(next(given) for _ in Adam._fields)), next(given)
            swapped = {name: next(given) for name in buffers}
            pieces = torch.split(adam.weights, [tensor.numel() for tensor in trained.values()])
            for (name, tensor), piece in zip(trained.items(), pieces, strict=True):
                swapped[name] = piece.view(tensor.shape).detach().requires_grad_()
            own = pytree.tree_map_only(Tensor, lambda _: next(given), batch)
            with torch.enable_grad():
                value, outputs = torch.func.functional_call(self._calling, swapped, (loss, own))
            gradients = torch.autograd.grad(
                value, [swapped[name] for name in trained], materialize_grads=True
            )
            outputs = {name: output.detach().clone() for name, output in outputs.items()}
            gradient = torch.cat([gradient.reshape(-1) for gradient in gradients])
            outputs["losses/grad_norm"] = adam.descend_plainly(gradient, rate, self._settings)
            names[:] = outputs
            return list(outputs.values())

        trace = graphs.trace(update, state, tensors)
        weights = self._adam.weights.untyped_storage().data_ptr()
        if any(tensor.untyped_storage().data_ptr() == weights for tensor in trace.fixed[len(state) :]):
            raise _Unfit("it keeps its own reference to a parameter. Reach parameters through the policy.")
        return trace, names

    def _require_unchanged(
        self, compiled: _Compiled, loss: Loss, batch: tuple[Any, ...], tensors: list[Tensor]
    ) -> None:
        """A Python number is part of the code, so one that a schedule changes would silently stand still."""
        now = self._captured(loss)
        changed = [name for name, value in compiled.captured.items() if now.get(name) != value]
        if changed and not self._trace(loss, batch, tensors)[0].is_same(compiled.trace):
            names = ", ".join(name.rpartition(".")[2] for name in changed)
            raise _Unfit(
                f"it depends on something that has changed ({names}). Pass that to step, as a tensor."
            )
        for name in changed:  # The loss does not read it: a counter, say.
            del compiled.captured[name]

    def _captured(self, loss: Loss) -> dict[str, Any]:
        own_network = self._calling.policy if self._settings.network is not None else None
        return dict(reachable(own_network, (), "policy")) | dict(reachable(loss, self._unwatched))

    def get_state(self) -> State:
        return {"is_off": self._is_off, "kinds": list(self._kinds)}

    def set_state(self, state: State) -> None:
        self._is_off, self._kinds = state["is_off"], list(state["kinds"])
        if self._is_off:
            log.info("This run could not compile its update, and stays eager.")
