"""Steps an actor's envs, or a share of them. A share gives the same rows as it would among the rest."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from covey.actors.collect.traces import Traces, merged, tracing
from covey.actors.collector import collect
from covey.actors.envs.agents.backend import Outcome
from covey.actors.envs.batch import EnvBatch
from covey.actors.envs.calls import EnvCall, Kind, kind_of
from covey.actors.envs.restore.separately import cut_state, is_separate
from covey.actors.envs.step import Crash
from covey.actors.envs.trial import MakingWatch, OrderWatch
from covey.actors.noise import NormalNoise
from covey.actors.player import Player
from covey.actors.rollout import Rollout
from covey.actors.some_rows import SomeRows, mixes_rows
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.layout import Room
from covey.cluster.workers.machine import describe_platform, device_for, exempt_imports_from_collection
from covey.cluster.workers.messages import ActorState
from covey.cluster.workers.runtime import CannotSplit
from covey.cluster.workers.seats import OtherSeats
from covey.cluster.workers.stopwatch import Stopwatch
from covey.common.metrics import Gauges, Tally, add_to
from covey.common.seeding import Globals, derive_seed
from covey.common.state import Columns
from covey.learners.algorithm import Algorithm, Progress

DRAWS = "it draws from the global generators of random, NumPy or torch. Draw from self.np_random"


@dataclass(frozen=True)
class Stepped:
    rollout: Rollout
    finished: list[tuple[float, int]]
    """The return and length of each episode that ended."""
    outcomes: list[Outcome]
    crashes: list[Crash]
    tally: Tally
    inexact_because: tuple[str, ...]
    traces: Traces | None

    @classmethod
    def join(cls, shares: Sequence["Stepped"]) -> "Stepped":
        tally: Tally = {}
        for share in shares:
            add_to(tally, share.tally)
        return cls(
            Rollout.join([share.rollout for share in shares]),
            [episode for share in shares for episode in share.finished],
            [outcome for share in shares for outcome in share.outcomes],
            [crash for share in shares for crash in share.crashes],
            tally,
            tuple(dict.fromkeys(reason for share in shares for reason in share.inexact_because)),
            None if shares[0].traces is None else merged(share.traces or {} for share in shares),
        )


def seed_of(experiment: Experiment, start_round: int) -> int:
    """`start_round` is the round in which an actor's envs began: 0, unless a resume added them."""
    return derive_seed(experiment.run.seed, "born", start_round) if start_round else experiment.run.seed


def globals_of(experiment: Experiment, actor: int, start_round: int) -> Globals:
    return Globals(
        derive_seed(seed_of(experiment, start_round), "actor", actor), experiment.run.actor_threads
    )


class Stepper:
    def __init__(
        self, experiment: Experiment, actor: int, start_round: int, share: range | None = None
    ) -> None:
        """`share` has the indices of its envs in the actor, if it does not have them all."""
        run, recipe, seed = experiment.run, experiment.recipe, seed_of(experiment, start_round)
        if not run.inline:
            exempt_imports_from_collection()
        self._algorithm, self._run, self._spaces = experiment.algorithm, run, experiment.spaces
        self._share, first, team = share, actor * run.envs_per_actor, recipe.team_size
        self._rows = slice(share.start * team, share.stop * team) if share else slice(0, run.envs_per_actor)
        self._env_indices = first + np.arange(run.envs_per_actor)
        self._noise = NormalNoise(derive_seed(seed, "noise", actor))
        self._gauges = Gauges(experiment.metrics, ("action", "episode"), "train/")
        self._device = device_for(run.actor_device, "actor_device")
        self._stopwatch: Stopwatch | None = None
        self._has_drawn = False
        spare = replace(recipe.source, first_env_index=run.total_envs + run.eval_envs)
        self._order = (
            OrderWatch(replace(recipe, source=spare))
            if run.witness and not first + self._rows.start
            else None
        )
        making = None if first + self._rows.start else MakingWatch(spare)
        self.globals = globals_of(experiment, actor, start_round)
        with self.globals.active():
            self._seats = OtherSeats(experiment, share.start if share else 0) if recipe.roster else None
            self._envs = EnvBatch(
                recipe,
                self._rows.stop - self._rows.start,
                seed,
                f"actor {actor}" + (f"'s envs from {share.start} on" if share and share.start else ""),
                first + self._rows.start,
                self._gauges.watch if self._gauges.metrics else None,
                others=self._seats.lineup if self._seats else None,
            )
            self.policy = self._algorithm.policy(self._spaces).eval().to(self._device)
        self._reasons = making.reasons() if making else []
        self._player = Player(self.policy, same_bits=not run.compile)
        self._acting = SomeRows(self._player, self._rows, run.envs_per_actor) if share else self._player

    def rebuild(self, algorithm: Algorithm) -> None:
        """Go on with other settings."""
        self._algorithm = algorithm
        with Globals(0, self._run.actor_threads).active():  # The envs' generators stay where they are.
            self.policy = self._player.policy = algorithm.policy(self._spaces).eval().to(self._device)

    def kinds_in_envs(self, name: str) -> list[Kind | None]:
        with self.globals.active():
            return [kind_of(env, name) for env in self._envs.envs]

    def call_envs(self, call: EnvCall, keep: bool) -> list[Any]:
        with self.globals.active():
            results = self._envs.call(call, keep)
        self._require_no_draws()
        return results

    def begin(
        self,
        state: ActorState | None,
        calls: Sequence[EnvCall] = (),
        room: Room | None = None,
        to_split: bool = False,
    ) -> list[str]:
        """Start afresh, or from the whole actor's state. Returns any reasons why that is not exact.

        With `room`, it times its first steps, and raises `WorthSplitting` if more processes would help.
        """
        self._envs.saves_separately = to_split or (state is not None and is_separate(state.envs))
        self.globals.mark()
        with self.globals.active():
            if state is None:
                reasons = self._envs.start(calls)
            else:
                own = cut_state(state.envs, _as_slice(self._share), self._rows) if self._share else state.envs
                reasons = self._envs.set_state(own, calls)
        self._has_drawn = self.globals.has_drawn
        if state is not None:
            self._noise.set_state(state.noise)
            self._player.memory = None if state.memory is None else np.array(state.memory)
            self.globals.set_state(state.globals)
        self.globals.mark()
        self._stopwatch = Stopwatch(room) if room else None
        self.trace_next_rounds()
        return [*self._reasons, *reasons]

    def trace_next_rounds(self) -> None:
        """As many as a stop's witness plays."""
        self._traced_rounds = self._run.lag + 1

    def why_whole(self) -> str | None:
        """After `begin` with `to_split`: why shares of these envs might give other bits, if they might."""
        if self._has_drawn:
            return DRAWS
        if shared := self._envs.shared_object():
            return f"its envs hold one and the same {shared}"
        with Globals(0, self._run.actor_threads).active():
            is_mixing = mixes_rows(self.policy, self._envs.inputs)
        return "the policy's output for one env depends on the others in the batch" if is_mixing else None

    def _require_no_draws(self) -> None:
        if self._share and self.globals.has_drawn:
            raise CannotSplit(DRAWS)

    def platform(self) -> dict[str, str]:
        on_gpu = {"actors' device": torch.cuda.get_device_name()} if self._device.type == "cuda" else {}
        return describe_platform() | on_gpu

    def roll(self, progress: Progress, weights: Columns, earlier: Columns | None) -> tuple[None, Stepped]:
        """One rollout, as the payload. `earlier` is self-play's draw from its pool."""
        with self.globals.active():
            stepped = self.step(progress, weights, earlier)
        self._require_no_draws()
        return None, stepped

    def step(self, progress: Progress, weights: Columns, earlier: Columns | None) -> Stepped:
        """Call with `globals` active."""
        run, envs = self._run, self._envs
        steps = progress.steps + run.total_envs * np.arange(run.rollout_steps)[:, None]
        chance = self._algorithm.epsilon(steps, self._env_indices, run.total_envs)
        epsilon = np.broadcast_to(0.0 if chance is None else chance, (run.rollout_steps, run.envs_per_actor))
        self._player.set_weights(weights)
        self._player.source = self._algorithm.noise(self._noise, self._env_indices)
        if self._seats:
            self._seats.fill(self.policy, earlier, epsilon)
        with tracing(envs.envs) if self._traced_rounds > 0 else nullcontext() as traces:
            rollout = collect(envs, self._acting, epsilon, self._stopwatch)
        self._traced_rounds -= 1
        self._stopwatch = None if self._stopwatch is None or self._stopwatch.is_done else self._stopwatch
        tally, own = self._gauges.take(), epsilon[:, self._rows]
        tally |= {} if chance is None else {"charts/epsilon": (float(own.sum()), own.size)}
        reasons = envs.audit() + (self._order.look_at(envs) if self._order and envs.was_audited else [])
        stepped = Stepped(rollout, envs.finished, [], envs.crashes, tally, tuple(reasons), traces)
        envs.finished, envs.crashes = [], []
        if envs.games:
            outcomes, envs.games.outcomes = envs.games.outcomes, []
            # A game that ended before the agent's first turn has no transition, but it has a return.
            unplayed = [(outcome.mean_return, 0) for outcome in outcomes if not outcome.mean_length]
            stepped = replace(stepped, outcomes=outcomes, finished=stepped.finished + unplayed)
        return stepped

    def snapshot(self) -> tuple[None, ActorState]:
        """Of its own rows, and without what the rest of the actor adds."""
        with self.globals.active():  # An env's `state_dict` is the user's code.
            envs = self._envs.get_state()
        memory = None if self._player.memory is None else self._player.memory[self._rows]
        return None, ActorState(envs, None, self._noise.get_state(), np.zeros(0), None, memory)

    def close(self) -> None:
        with self.globals.active():
            self._envs.close()


def _as_slice(span: range) -> slice:
    return slice(span.start, span.stop)
