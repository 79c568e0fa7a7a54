"""The update of any loss as one graph: forward, backward, clipping and Adam.

What cannot be compiled is said once, and from then on every update is eager. That choice is part of the
learner's state, since the two ways differ in their last bits.
"""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from covey.actors.policies.memory.cells import UserCell
from covey.actors.policies.policy import Tensors
from covey.common.garbage import collection_paused
from covey.common.state import State
from covey.learners.algorithm import Algorithm
from covey.learners.losses import Loss
from covey.learners.update import stages, torch_internals
from covey.learners.update.closures import identity, python_state, reachable, replace_tensors, signature
from covey.learners.update.compiling import graphs
from covey.learners.update.compiling.span import Span
from covey.learners.update.group import GRAD_NORM, POLICY, ParameterGroup
from covey.learners.update.parts import GRADIENT

log = logging.getLogger("covey")

MAX_GRAPHS = 4
"""For each optimizer."""
MAX_CHANGES = 8
"""Of the settings in a run. Each takes seconds to compile, which a schedule would pay in every round."""


class _NotCompilable(Exception):
    """Why a loss cannot be one fixed graph."""


@dataclass
class _Compiled:
    kind: str
    trace: graphs.Trace
    span: Span
    names: list[str]
    closure: dict[str, Any]
    """What the loss could reach when it was traced, by path."""


class _Call(NamedTuple):
    group: ParameterGroup
    loss: Loss
    arguments: tuple[Any, ...]
    """The loss's, with whole stacks in place of one minibatch."""
    minibatch: list[Tensor]
    shared: list[Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        """Those of one update, in the order of `arguments`."""
        return [*self.minibatch, *self.shared]


class _Calling(nn.Module):
    """`functional_call` swaps a module's tensors only around its `forward`."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        super().__init__()
        self.trained = nn.ModuleList(modules)

    def forward(self, loss: Loss, batch: tuple[Any, ...]) -> tuple[Tensor, Tensors]:
        return loss(*batch)

    def places(self) -> dict[str, Tensor]:
        """Each parameter and buffer by path, with one path to a module that has several.

        Given two, `functional_call` would swap twice and leave its stand-in behind.
        """
        return {
            path: tensor
            for prefix, module in self.named_modules()
            for named in (module.named_parameters, module.named_buffers)
            for path, tensor in named(prefix, recurse=False, remove_duplicate=False)
        }


def has_own_layers(policy: nn.Module, settings: Algorithm) -> bool:
    return settings.network is not None or any(isinstance(part, UserCell) for part in policy.modules())


class CompiledUpdates:
    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        settings: Algorithm,
        owner: object,
        applies: bool = True,
        fuses: bool = True,
    ) -> None:
        """`modules` has the policy, and gains whatever else the owner's optimizers train.

        Unless a graph `applies` the gradient, that is among its outputs. Unless it `fuses`, it keeps
        torch's own kernels, and needs no compiler.
        """
        self._modules, self._settings, self._applies, self._fuses = modules, settings, applies, fuses
        self._has_own_layers = has_own_layers(modules[POLICY], settings)
        self._unwatched = {id(modules[POLICY]), id(settings), id(owner)}
        self._rates: dict[str, Tensor] = {}
        """As tensors, so that they can change without a new graph."""
        self._compiled: dict[Any, _Compiled] = {}
        self._kinds: list[str] = []
        """Each graph's optimizer and shapes, so far in the run. Unlike `_compiled`, it outlives a resume."""
        self._is_off, self._changes = False, 0
        self._checked: set[Any] = set()
        self.inexact_reason: str | None = None

    def run(
        self,
        group: ParameterGroup,
        loss: Loss,
        stacked: Sequence[Any],
        shared: Sequence[Any],
        rate: float,
        modes: int,
    ) -> Tensors | None:
        """An update for each row of `stacked`, or one if that is empty. The outputs are [updates, ...].

        None if they have to be made eagerly. `modes` differs if other layers are in eval mode.
        """
        if self._is_off:
            return None
        stacks, tensors = list[Tensor](), list[Tensor]()
        key = (group.name, modes, identity(loss), signature(stacked, stacks, 1), signature(shared, tensors))
        # A CUDA graph would keep the first value of a tensor that is on the host.
        device = group.adam.weights.device
        tensors = [tensor.to(device, non_blocking=True).contiguous() for tensor in tensors]
        if key not in self._checked:
            minibatch = [stack[0].to(device).contiguous() for stack in stacks]
            try:
                with collection_paused():
                    self._prepare(key, _Call(group, loss, (*stacked, *shared), minibatch, tensors))
            except Exception as error:  # If the loss itself is at fault, the eager update raises it again.
                reason = str(error).strip().partition("\n")[0] or type(error).__name__
                log.warning("The update cannot be compiled, so training goes on eagerly: %s", reason)
                log.debug("Compiling failed.", exc_info=True)
                self._is_off = True
                return None
            self._checked.add(key)
        self._rates[group.name].fill_(rate)
        compiled = self._compiled[key]
        outputs = compiled.span.run(len(stacks[0]) if stacks else 1, stacks, tensors)
        return dict(zip(compiled.names, outputs, strict=True))

    def finish_round(self) -> None:
        self._checked.clear()

    def count_change(self) -> None:
        self._changes += 1
        if self._changes > MAX_CHANGES and not self._is_off:
            log.warning("The settings keep changing, so training goes on eagerly instead of compiling again.")
            self._is_off = True

    def _prepare(self, key: Any, call: _Call) -> None:
        if key in self._compiled:
            self._require_unchanged(self._compiled[key], call)
            return
        name, shapes = call.group.name, [tuple(tensor.shape) for tensor in call.tensors]
        if not shapes:
            raise _NotCompilable("it is given no tensors. Pass the batch to step, after the loss.")
        kind = f"{name}: {shapes}"
        if sum(one.kind == kind for one in self._compiled.values()) < self._kinds.count(kind):
            self.inexact_reason = "an update that was compiled before could not be compiled again"
        else:
            self._kinds.append(kind)
        if len(self._kinds) > MAX_GRAPHS * len({POLICY, *(one.partition(":")[0] for one in self._kinds)}):
            raise _NotCompilable(
                "its arguments keep changing. Give it tensors of fixed shapes, padded with weights of 0."
            )
        started = time.perf_counter()
        if self._fuses:
            torch_internals.require_cpp_compiler()
        self._rates.setdefault(name, torch.zeros_like(call.group.adam.step))
        self._unwatched.add(id(call.group))
        trace, names = self._trace(call)
        if self._has_own_layers:
            self._require_repeatable(trace, call)
        span = Span(trace, call.minibatch, call.shared, self._fuses)
        self.inexact_reason = None
        self._compiled[key] = _Compiled(kind, trace, span, names, self._closure(call.loss))
        done = "Compiled" if self._fuses else "Traced"
        log.info("%s the update in %.0f s.", done, time.perf_counter() - started)

    def _trace(self, call: _Call) -> tuple[graphs.Trace, list[str]]:
        group, calling = call.group, _Calling(self._modules.values())
        places, buffers, names = calling.places(), list(calling.buffers()), list[str]()
        state = [*group.adam, self._rates[group.name], *buffers]

        def update(*arguments: Tensor) -> list[Tensor]:
            given = iter(arguments)
            adam, rate = stages.Adam(*(next(given) for _ in group.adam)), next(given)
            stand_ins = {buffer: next(given) for buffer in buffers}
            trained = [view.detach().requires_grad_() for view in group.views(adam.weights)]
            stand_ins |= zip(group.parameters, trained, strict=True)
            swapped = {path: stand_ins[tensor] for path, tensor in places.items() if tensor in stand_ins}
            batch = replace_tensors(call.arguments, given)
            with torch.enable_grad():
                value, outputs = torch.func.functional_call(
                    calling, swapped, (call.loss, batch), tie_weights=False
                )
            gradient = stages.gradient(value, trained)
            reduced = stages.reduce([gradient], group.settings)
            outputs = {name: output.detach().clone() for name, output in outputs.items()}
            if self._applies:
                outputs[GRAD_NORM] = reduced.norm
                adam.apply_plainly(reduced, rate, group.settings)
            else:
                outputs = {GRADIENT: gradient, **outputs}
            names[:] = outputs
            return list(outputs.values())

        trace = graphs.trace(update, state, call.tensors)
        weights = group.adam.weights.untyped_storage().data_ptr()
        if any(tensor.untyped_storage().data_ptr() == weights for tensor in trace.fixed[len(state) :]):
            raise _NotCompilable(
                "it keeps its own reference to a parameter. Reach parameters through their module."
            )
        return trace, names

    def _require_repeatable(self, trace: graphs.Trace, call: _Call) -> None:
        """A user's network may count its calls, or draw from its own generator. A graph would do so once."""
        before = python_state(self._modules[POLICY])
        is_same = self._trace(call)[0].is_same(trace)
        after = python_state(self._modules[POLICY])
        if changed := [name for name, value in after.items() if before.get(name) != value]:
            raise _NotCompilable(f"each pass of the network changes its {changed[0]}. Keep that in a buffer.")
        if not is_same:
            raise _NotCompilable("the network computes something else in each pass. Keep state in buffers.")

    def _require_unchanged(self, compiled: _Compiled, call: _Call) -> None:
        """A Python number is part of the code, so one that a schedule changes would silently stand still."""
        now = self._closure(call.loss)
        changed = [name for name, value in compiled.closure.items() if now.get(name) != value]
        if changed and not self._trace(call)[0].is_same(compiled.trace):
            names = ", ".join(name.rpartition(".")[2] for name in changed)
            raise _NotCompilable(
                f"it depends on something that has changed ({names}). Pass that to step, as a tensor."
            )
        for name in changed:  # The loss does not read it: a counter, say.
            del compiled.closure[name]

    def _closure(self, loss: Loss) -> dict[str, Any]:
        own_network = self._modules[POLICY] if self._has_own_layers else None
        return dict(reachable(own_network, (), "policy")) | dict(reachable(loss, self._unwatched))

    def get_state(self) -> State:
        return {"is_off": self._is_off, "kinds": list(self._kinds), "changes": self._changes}

    def set_state(self, state: State) -> None:
        self._is_off, self._kinds, self._changes = state["is_off"], list(state["kinds"]), state["changes"]
        if self._is_off and self._changes <= MAX_CHANGES:
            log.info("This run could not compile its update, and stays eager.")
