"""The optimizers, through which every algorithm's loss goes. `stages` has the arithmetic of an update."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from covey.actors.policies.modes import averaging, batch_norms, frozen_blocks, has_modes
from covey.actors.policies.normalizer import Normalizer
from covey.actors.policies.policy import Policy, Tensors
from covey.common.errors import CheckpointError, ConfigError
from covey.common.metrics import Tally, add_to
from covey.common.state import Array, State
from covey.learners.algorithm import Algorithm, is_built_in
from covey.learners.losses import Cut, Loss
from covey.learners.update import transfer
from covey.learners.update.closures import identity, replace_tensors, tensors_of
from covey.learners.update.compiling.compiled import CompiledUpdates, has_own_layers
from covey.learners.update.group import GRAD_NORM, POLICY, ParameterGroup
from covey.learners.update.linear import use_onednn
from covey.learners.update.parts import Compute, Job, Parts
from covey.learners.update.tape import Tapes
from covey.learners.update.transfer import Item, Prepared


@dataclass(frozen=True)
class Update:
    """What an `update` metric is given."""

    policy: Policy
    outputs: Tensors
    """What the loss gave besides itself, and `losses/grad_norm`."""
    optimizer: str = POLICY
    """The name of the optimizer that stepped."""


class Optimizer:
    """A named group of parameters with an Adam of its own. `Updater.add_optimizer` makes one."""

    def __init__(self, updater: "Updater", group: ParameterGroup) -> None:
        self._updater, self._group = updater, group

    @property
    def updates(self) -> int:
        """How many steps it has made in the run."""
        return self._group.updates

    def step(self, loss_function: Loss, *batch: Any, cut: Cut | None = None) -> Tensors:
        """As `Updater.step`, but only this optimizer's parameters move."""
        return self._updater._step(self._group, loss_function, batch, cut)

    def steps(
        self, loss_function: Loss, *stacked: Any, shared: Sequence[Any] = (), cut: Cut | None = None
    ) -> Tensors:
        """As `Updater.steps`, but only this optimizer's parameters move."""
        return self._updater._steps(self._group, partial(self.step, cut=cut), loss_function, stacked, shared)


class Updater:
    """Trains the policy with Adam, and holds any further optimizers.

    A step never waits for the device. `finish_round` reads everything back at once.
    """

    def __init__(
        self,
        policy: Policy,
        settings: Algorithm,
        watch: Callable[[Update], None] | None = None,
        compile: bool = False,
        parts: Parts | None = None,
    ) -> None:
        self._with_modes: list[nn.Module] = []
        """What is in train mode during a step, but for its parts in `_kept_in_eval`."""
        self._kept_in_eval: list[nn.Module] = []
        if settings.network is not None or has_modes(policy):
            self._with_modes.append(policy)
            self._kept_in_eval += frozen_blocks(policy)
        self.policy = policy.eval()
        self.rate = settings.learning_rate
        self.updates = 0
        """The steps of the optimizer that has made the most."""
        self.starts_trained = False
        """Whether the policy's weights are not new ones. It is set before the learner is built."""
        self.skipped = 0
        """The steps, of any optimizer, whose gradient was not finite."""
        self.device = next(policy.parameters(), torch.zeros(())).device
        self._settings, self._watch = settings, watch
        self._modules: dict[str, nn.Module] = {POLICY: policy}
        """The policy, and by optimizer the modules that are no part of it."""
        self._groups = {POLICY: ParameterGroup(POLICY, _trainable(policy), settings, self.device)}
        self._parts, self._compiled, self._tapes = parts, None, Tapes()
        self._is_built_in = is_built_in(settings) and not has_own_layers(policy, settings)
        if self._is_built_in:
            use_onednn(policy)
        # On a GPU, launching the kernels one by one takes far longer than running them.
        if compile or (self._is_built_in and self.device.type == "cuda"):
            self._compiled = CompiledUpdates(self._modules, settings, self, not parts, fuses=compile)

    def add_optimizer(
        self,
        name: str,
        *modules: nn.Module,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        max_grad_norm: float | None = None,
    ) -> Optimizer:
        """An optimizer for the trainable parameters of `modules`. Call it while the learner is built.

        A part of the policy is no longer moved by `step`. Any other module, such as a critic, is put on the
        device and checkpointed, but is not sent to the actors. The keywords default to the algorithm's
        settings, and `learning_rate` follows its schedule in proportion.
        """
        self._require_addable(name, modules)
        given = {"learning_rate": learning_rate, "weight_decay": weight_decay, "max_grad_norm": max_grad_norm}
        settings = self._settings.replace(**{key: value for key, value in given.items() if value is not None})
        known = {module for root in self._modules.values() for module in root.modules()}
        if outside := [module for module in modules if module not in known]:
            added = self._modules[name] = nn.ModuleList(outside)
            self._with_modes += [added] if has_modes(added) else []
            self._kept_in_eval += [block for block in frozen_blocks(added) if block not in known]
            added.to(self.device).eval()
            if self._is_built_in:
                use_onednn(added)
        parameters = _trainable(nn.ModuleList(modules))
        self._groups[name] = ParameterGroup(name, parameters, settings, self.device)
        taken = set(parameters)
        rest = [parameter for parameter in self._groups[POLICY].parameters if parameter not in taken]
        self._groups[POLICY] = ParameterGroup(POLICY, rest, self._settings, self.device)
        return Optimizer(self, self._groups[name])

    def _require_addable(self, name: str, modules: tuple[nn.Module, ...]) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"\w+", name) or name in self._groups:
            raise ConfigError(
                f"An optimizer needs a name of its own, of letters, digits and underscores, not {name!r}. "
                f"Taken: {', '.join(self._groups)}."
            )
        if self.updates:
            raise ConfigError(f"Add the optimizer '{name}' while the learner is built, before any update.")
        if not all(isinstance(module, nn.Module) for module in modules):
            raise ConfigError(
                f"The optimizer '{name}' takes torch modules. Put a lone parameter into an nn.ParameterDict."
            )
        parameters = set(_trainable(nn.ModuleList(modules)))
        if not parameters:
            raise ConfigError(f"The optimizer '{name}' has no trainable parameter.")
        for other in self._groups.values():
            if other.name != POLICY and not parameters.isdisjoint(other.parameters):
                raise ConfigError(
                    f"The optimizers '{other.name}' and '{name}' share a parameter. Give it to one of them."
                )

    @property
    def inexact_reason(self) -> str | None:
        """Why the updates are not those of the run left alone, if they are not."""
        return self._compiled.inexact_reason if self._compiled else None

    @property
    def is_compiled(self) -> bool:
        return bool(self._compiled and not self._compiled.get_state()["is_off"])

    def upload(self, *groups: Mapping[str, Array]) -> list[Tensors]:
        """Each group of arrays as tensors on the policy's device, all in one transfer."""
        return transfer.upload(self.device, *groups)

    def upload_slices(self, *groups: Mapping[str, Array]) -> list[slice]:
        """Slices of the arrays' common first axis, each worth an `upload`.

        On a GPU, one slice is then copied while the one before is worked on.
        """
        return transfer.slices(*groups)

    def prefetch(self, prepare: Callable[[Item], Prepared], items: Sequence[Item]) -> Iterator[Prepared]:
        """`map(prepare, items)`, which another core may work on during the updates.

        So `prepare` must not read what updates change, nor draw random numbers.
        """
        is_covey_only = self._settings.network is None and not self._with_modes  # A user's code may draw.
        if self._compiled and is_covey_only and self.device.type == "cpu":
            return transfer.prefetch(prepare, items)
        return map(prepare, items)

    def step(self, loss_function: Loss, *batch: Any, cut: Cut | None = None) -> Tensors:
        """One update of the policy on `loss_function(*batch)`. Returns its further outputs.

        Several learners share the batch as `cut` says, or else by rows if a trial shows that to be right.
        """
        return self._step(self._groups[POLICY], loss_function, batch, cut)

    def steps(
        self, loss_function: Loss, *stacked: Any, shared: Sequence[Any] = (), cut: Cut | None = None
    ) -> Tensors:
        """One update on `loss_function(*minibatch, *shared)` for each minibatch of `stacked`.

        The tensors in `stacked`, and the outputs, are [updates, ...]. Compiled, this is faster than a loop
        over `step`.
        """
        return self._steps(self._groups[POLICY], partial(self.step, cut=cut), loss_function, stacked, shared)

    @contextmanager
    def fixed_batch_norm(self, forward: Callable[[], object]) -> Iterator[None]:
        """Steps in this block use the policy's running statistics, as the actors did, and leave them alone.

        A probability ratio needs that. After the block, `forward` should run the policy on the round's data,
        from which the statistics then learn. Without batch norm, it is not called.
        """
        before = self._kept_in_eval
        frozen = {part for block in before for part in block.modules()}
        layers = (
            [layer for layer in batch_norms(self.policy) if layer not in frozen] if self._with_modes else []
        )
        self._kept_in_eval = before + layers
        try:
            yield
            if layers:
                with averaging(layers), torch.no_grad():
                    forward()
        finally:
            self._kept_in_eval = before

    def _rate_of(self, group: ParameterGroup) -> float:
        return self.rate * (group.settings.learning_rate / self._settings.learning_rate)

    def _step(self, group: ParameterGroup, loss: Loss, batch: tuple[Any, ...], cut: Cut | None) -> Tensors:
        span = self._run_compiled(group, loss, (), batch)
        if span is None:
            with self._training(group):
                outputs = group.apply(self._differentiate(group, loss, batch, cut), self._rate_of(group))
            self._record(group, {name: output[None] for name, output in outputs.items()})
            return outputs
        return {name: column[0] for name, column in span.items()}

    def _differentiate(
        self, group: ParameterGroup, loss: Loss, batch: tuple[Any, ...], cut: Cut | None
    ) -> Tensors:
        is_coveys = not self._with_modes and str(getattr(loss, "__module__", "")).startswith("covey.")
        eagerly: Compute = partial(group.differentiate, loss)
        if is_coveys and self._is_built_in and self.device.type == "cpu":
            key = group.name, identity(loss), *(one.has_extremes for one in self._normalizers)
            eagerly = partial(self._tapes.run, key, eagerly)
        if self._parts is None:
            return eagerly(batch)

        def compute(part: tuple[Any, ...]) -> Tensors:
            span = self._compiled and self._compiled.run(group, loss, (), part, 0.0, len(self._kept_in_eval))
            return {name: column[0] for name, column in span.items()} if span else eagerly(part)

        buffers = [buffer for module in self._with_modes for buffer in module.buffers()]
        job = Job(group.name, loss, batch, compute, eagerly, None if is_coveys else buffers)
        return self._parts.results(job, cut)

    @cached_property
    def _normalizers(self) -> list[Normalizer]:
        """Their statistics decide which steps a pass takes."""
        return [
            one for root in self._modules.values() for one in root.modules() if isinstance(one, Normalizer)
        ]

    def _steps(
        self,
        group: ParameterGroup,
        step: Callable[..., Tensors],
        loss: Loss,
        stacked: Sequence[Any],
        shared: Sequence[Any],
    ) -> Tensors:
        count = _count_minibatches(stacked)
        if self._watch and self._compiled and count > 1:  # It sees the policy after each update.
            ones = (_minibatch(stacked, slice(row, row + 1)) for row in range(count))
            spans = [self._steps(group, step, loss, one, shared) for one in ones]
            return {name: torch.cat([span[name] for span in spans]) for name in spans[0]}
        span = self._run_compiled(group, loss, stacked, shared)
        return span or _one_by_one(partial(step, loss), stacked, shared)

    def _run_compiled(
        self,
        group: ParameterGroup,
        loss: Loss,
        stacked: Sequence[Any],
        shared: Sequence[Any],
    ) -> Tensors | None:
        if self._compiled is None or self._parts:
            return None
        rate, modes = self._rate_of(group), len(self._kept_in_eval)
        with self._training(group):
            span = self._compiled.run(group, loss, stacked, shared, rate, modes)
        if span is not None:
            self._record(group, span)
        return span

    @contextmanager
    def _training(self, group: ParameterGroup) -> Iterator[None]:
        if not group.parameters:
            raise ConfigError(
                "updater.step has nothing to train: the policy's parameters are all frozen, or belong to "
                "other optimizers."
            )
        for module in self._with_modes:
            module.train()
        for module in self._kept_in_eval:
            module.eval()
        try:
            yield
        finally:
            for module in self._with_modes:
                module.eval()

    def _record(self, group: ParameterGroup, span: Tensors) -> None:
        group.updates += len(span[GRAD_NORM])
        group.outputs.append(span)
        self.updates = max(self.updates, group.updates)
        if self._watch:
            self._watch(Update(self.policy, {name: column[0] for name, column in span.items()}, group.name))

    def finish_round(self) -> Tally:
        """The logged outputs of the updates that were not skipped. Raises if training has diverged."""
        if self._compiled:
            self._compiled.finish_round()
        tally: Tally = {}
        try:
            for group in self._groups.values():
                add_to(tally, group.finish_round())
        finally:
            self._count()
        return tally

    def count_change(self) -> None:
        """The learner was built again with other settings."""
        if self._compiled:
            self._compiled.count_change()

    def _count(self) -> None:
        self.updates = max(group.updates for group in self._groups.values())
        self.skipped = sum(group.skipped for group in self._groups.values())

    def _outside_tensors(self, name: str) -> dict[str, Tensor]:
        """The parameters and buffers that are saved with an optimizer, since the policy lacks them."""
        if name not in self._modules:
            return {}
        in_policy = set(map(id, self.policy.state_dict(keep_vars=True).values()))
        tensors = self._modules[name].state_dict(keep_vars=True)
        return {key: tensor.detach() for key, tensor in tensors.items() if id(tensor) not in in_policy}

    def get_state(self) -> State:
        state = self._groups[POLICY].get_state()
        for name, group in self._groups.items():
            if name != POLICY:
                weights = {key: one.cpu().numpy().copy() for key, one in self._outside_tensors(name).items()}
                state.setdefault("optimizers", {})[name] = group.get_state() | {"weights": weights}
        state |= {"parts": self._parts.get_state()} if self._parts else {}
        return state | ({"compiled": self._compiled.get_state()} if self._compiled else {})

    def set_state(self, state: State) -> None:
        saved = {POLICY: state, **state.get("optimizers", {})}
        if saved.keys() != self._groups.keys():
            raise CheckpointError(
                f"The checkpoint has the optimizers {list(saved)}, and the learner has {list(self._groups)}. "
                "Resume with the algorithm that wrote it, which must add them while its learner is built."
            )
        for name, group in self._groups.items():
            group.set_state(saved[name])
            if name != POLICY:
                for key, tensor in self._outside_tensors(name).items():
                    tensor.copy_(torch.tensor(saved[name]["weights"][key]))
        self._count()
        if self._parts and "parts" in state:
            self._parts.set_state(state["parts"])
        if self._compiled and "compiled" in state:
            self._compiled.set_state(state["compiled"])


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _count_minibatches(stacked: Sequence[Any]) -> int:
    shapes = [tuple(tensor.shape) for tensor in tensors_of(stacked)]
    if len(counts := {shape[:1] for shape in shapes}) != 1 or counts & {(), (0,)}:
        raise ConfigError(
            f"steps takes tensors that are all [updates, ...], with at least one update, but got {shapes}. "
            "Give what all updates have in common as shared=."
        )
    return shapes[0][0]


def _minibatch(stacked: Sequence[Any], rows: int | slice) -> Any:
    return replace_tensors(stacked, (tensor[rows] for tensor in tensors_of(stacked)))


def _one_by_one(step: Callable[..., Tensors], stacked: Sequence[Any], shared: Sequence[Any]) -> Tensors:
    rows = zip(*(tensor.unbind() for tensor in tensors_of(stacked)), strict=True)
    outputs = [step(*replace_tensors(stacked, iter(row)), *shared) for row in rows]
    return {name: torch.stack([one[name] for one in outputs]) for name in outputs[0]}
