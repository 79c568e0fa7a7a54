"""Each member learns from its own agents' steps, with its own optimizers and its own replay."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from covey.actors.policies.policy import Policy
from covey.common.metrics import Tally
from covey.common.state import State
from covey.learners.algorithm import Algorithm, Learned, Learner, Progress
from covey.learners.replay.rate_limiter import RateLimiter
from covey.learners.replay.shard import ITEMS, Shard, ShardSpec
from covey.learners.replay.spec import Push, ReplaySpec
from covey.learners.team.adder import Part
from covey.learners.team.policy import TeamPolicy
from covey.learners.team.settings import Team
from covey.learners.update.updater import Updater


class Updaters:
    """What a learner's worker needs of an `Updater`, for one of each member. Tags end in its name."""

    def __init__(self, team: Team, policy: TeamPolicy, make: Callable[[Policy, Algorithm], Updater]) -> None:
        self.by_name = {
            one.name: make(own, one.algorithm) for one, own in zip(team.members, policy.own, strict=True)
        }
        self._all = self.by_name.values()
        self.rate, self.starts_trained = 0.0, False

    @property
    def updates(self) -> int:
        return sum(updater.updates for updater in self._all)

    @property
    def skipped(self) -> int:
        return sum(updater.skipped for updater in self._all)

    @property
    def inexact_reason(self) -> str | None:
        return next(filter(None, (updater.inexact_reason for updater in self._all)), None)

    @property
    def is_compiled(self) -> bool:
        return all(updater.is_compiled for updater in self._all)

    def finish_round(self) -> Tally:
        tallies = {name: updater.finish_round() for name, updater in self.by_name.items()}
        return {f"{tag}/{name}": value for name, tally in tallies.items() for tag, value in tally.items()}

    def count_change(self) -> None:
        for updater in self._all:
            updater.count_change()

    def get_state(self) -> State:
        return {"members": {name: updater.get_state() for name, updater in self.by_name.items()}}

    def set_state(self, state: State) -> None:
        for name, updater in self.by_name.items():
            updater.set_state(state["members"][name])


class TeamLearner:
    def __init__(self, team: Team, updaters: Updaters, generator: np.random.Generator) -> None:
        self._team, self._updaters, self._learners = team, updaters.by_name, dict[str, Learner]()
        for place, member in enumerate(team.members):
            updater = self._updaters[member.name]
            updater.starts_trained = updaters.starts_trained
            learner = member.algorithm.learner(updater, generator)
            if replay := member.algorithm.replay():
                envs, seed = len(team.columns_of(place, team.envs)), int(generator.integers(2**63))
                stacked = tuple(updater.policy.spaces.parts)
                shard = ShardSpec(
                    replay.capacity, envs, seed, replay.priority_exponent, 1, stacked, replay.sequences
                )
                learner = WithReplay(learner, replay, shard)
            self._learners[member.name] = learner

    def learn(self, data: Sequence[Sequence[Part]], progress: Progress) -> Learned:
        metrics: dict[str, Any] = {}
        for member, parts in zip(self._team.members, zip(*data, strict=True), strict=True):
            updater, learner = self._updaters[member.name], self._learners[member.name]
            for part in parts:
                updater.policy.absorb(part.moments)
            updater.rate = metrics[f"charts/learning_rate/{member.name}"] = member.algorithm.rate(progress)
            if isinstance(learner, WithReplay) or any(part.steps for part in parts):
                learned = learner.learn([part.items for part in parts], progress)
                metrics |= {f"{tag}/{member.name}": value for tag, value in learned.metrics.items()}
        return Learned(metrics)

    def get_state(self) -> State:
        return {name: learner.get_state() for name, learner in self._learners.items()}

    def set_state(self, state: State) -> None:
        for name, learner in self._learners.items():
            learner.set_state(state[name])


class WithReplay:
    """A learner with its one shard beside it. It takes the actors' pushes."""

    def __init__(self, learner: Learner, replay: ReplaySpec, spec: ShardSpec) -> None:
        self._learner, self._replay = learner, replay
        self._shard, self._limiter = Shard(spec), RateLimiter()

    def learn(self, data: Sequence[Push], progress: Progress) -> Learned:
        shard, replay = self._shard, self._replay
        for push in data:
            shard.add(None, push)
            self._limiter.earn(replay, len(push.items["stream"]))
        updates = self._limiter.spend(replay, [shard.table.ring.size])
        samples = [shard.sample(updates, replay.batch_size)] if updates else []
        learned = self._learner.learn(samples, progress)
        if samples and learned.priorities is not None:
            priorities = torch.as_tensor(learned.priorities).cpu().numpy()
            is_finite = np.isfinite(priorities)
            shard.table.update_priorities(samples[0].keys[is_finite], priorities[is_finite])
        return replace(
            learned, metrics={**learned.metrics, "replay/fill": shard.table.ring.size / replay.capacity}
        )

    def get_state(self) -> State:
        state: State = {
            "learner": self._learner.get_state(),
            "limiter": vars(self._limiter).copy(),
            "replay": {},
        }
        if self._limiter.inserted or self._shard.frames.rings:
            saved = state["replay"] = self._shard.snapshot({})
            pieces = range(len(saved.pop("pieces")))
            saved["spans"] = [span for piece in pieces for span in self._shard.piece(piece)["spans"]]
        return state

    def set_state(self, state: State) -> None:
        self._learner.set_state(state["learner"])
        self._limiter = RateLimiter(**state["limiter"])
        if not (saved := state["replay"]):
            return
        oldest, masses = saved["live"][ITEMS][0], saved["masses"]
        self._shard.resume(oldest, saved["generator"])
        for span in saved["spans"]:
            is_weighed = span["ring"] == ITEMS and masses is not None
            own = masses[span["start"] - oldest :][: len(span["rows"]["stream"])] if is_weighed else None
            self._shard.load([{**span, "masses": own}])
