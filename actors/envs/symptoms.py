"""Plain bugs from which no policy can learn, and the signs of life that rule each of them out."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from covey.actors.envs.agents.groups import POLICY
from covey.actors.rollout import Rollout
from covey.actors.spaces import Spaces
from covey.common.state import Array, Columns

STEPS_TO_TELL, STEPS_TO_MISS_A_REWARD, EPISODES_TO_TELL = 2_000, 20_000, 10


class Symptom(enum.Enum):
    CONSTANT = (
        "The observation never changed in {steps:,} steps, so a policy cannot tell one state from another. "
        "Build it anew from the state in step and in reset."
    )
    DEAF = (
        "The actions changed nothing in {steps:,} steps: other actions gave the same observations and "
        "rewards. See that step uses its action."
    )
    UNREWARDED = (
        "The reward was always 0 in {steps:,} steps. Either step never returns one, or it is so rare that "
        "learning may need a shaped reward, --demos or --her."
    )
    UNRESET = "Some state outlives reset: {evidence}. Unless that is meant, set it back in reset."

    def named(self, steps: int, evidence: str = "each episode began as the last one ended") -> str:
        return self.value.format(steps=steps, evidence=evidence)


@dataclass
class Vitals:
    """What a run's envs have shown so far."""

    steps: int = 0
    episodes: int = 0
    ruled_out: set[Symptom] = field(default_factory=set)
    suspected: set[Symptom] = field(default_factory=set)
    """A symptom that could not have shown is in neither."""
    has_changed: dict[str, bool] = field(default_factory=dict)
    """If several policies learn, for each that has played: whether its observation has changed."""

    def add(self, other: "Vitals") -> None:
        self.steps += other.steps
        self.episodes += other.episodes
        self.ruled_out |= other.ruled_out
        self.suspected |= other.suspected
        for name, has_changed in other.has_changed.items():
            self.has_changed[name] = has_changed or self.has_changed.get(name, False)

    def symptoms(self, budget: int) -> dict[Symptom | str, str]:
        """In words, those that have had time to be ruled out. A reward may come only as an episode ends."""
        if self.steps < STEPS_TO_TELL or (self.episodes < EPISODES_TO_TELL and 2 * self.steps < budget):
            return {}
        is_early = self.steps < min(STEPS_TO_MISS_A_REWARD, budget / 2)
        left = self.suspected - self.ruled_out - ({Symptom.UNREWARDED} if is_early else set())
        found: dict[Symptom | str, str] = {one: one.named(self.steps) for one in Symptom if one in left}
        blind = (
            [] if Symptom.CONSTANT in left else [name for name, has in self.has_changed.items() if not has]
        )
        return found | {
            name: f"Of the policy '{name}': {Symptom.CONSTANT.named(self.steps)}" for name in blind
        }


class VitalsWatch:
    """Looks at an actor's rollouts, until every symptom is ruled out."""

    def __init__(self, spaces: Spaces, sees_resets: bool, policies: Sequence[str] = ()) -> None:
        """With `sees_resets`, the first rollout begins the envs' first episodes. `policies` names several."""
        self._policies, self._has_changed = policies, dict[str, bool]()
        self._first_seen: dict[str, Columns] = {}
        self._names, self._first = list(spaces.parts), Columns()
        self._ruled_out = set() if sees_resets else {Symptom.UNRESET}

    def look_at(self, rollout: Rollout) -> Vitals:
        if len(self._ruled_out) == len(Symptom) and sum(self._has_changed.values()) == len(self._policies):
            return Vitals(ruled_out=set(self._ruled_out), has_changed=dict(self._has_changed))
        rollout = rollout.on_host()
        self._look_at_policies(rollout)
        self._first = self._first or {name: rollout.inputs[name][0].copy() for name in self._names}
        tests = {
            Symptom.CONSTANT: self._is_constant,
            Symptom.DEAF: self._is_deaf,
            Symptom.UNREWARDED: lambda rollout: not rollout.reward.any(),
            Symptom.UNRESET: self._is_unreset,
        }
        found = {symptom: test(rollout) for symptom, test in tests.items() if symptom not in self._ruled_out}
        self._ruled_out |= {symptom for symptom, shows in found.items() if shows is False}
        suspected = {symptom for symptom, shows in found.items() if shows}
        return Vitals(
            rollout.steps, int(rollout.ended.sum()), set(self._ruled_out), suspected, dict(self._has_changed)
        )

    def _look_at_policies(self, rollout: Rollout) -> None:
        for place, policy in enumerate(self._policies):
            own = rollout.valid & (rollout.inputs[POLICY][:-1] == place)
            if own.any() and not self._has_changed.get(policy):
                seen = {name: rollout.inputs[name][:-1][own] for name in self._names}
                first = self._first_seen.setdefault(policy, {name: rows[0] for name, rows in seen.items()})
                self._has_changed[policy] = any((rows != first[name]).any() for name, rows in seen.items())

    def _is_constant(self, rollout: Rollout) -> bool:
        seen = {name: rollout.inputs[name][:-1] for name in self._names}
        return all((seen[name] == first)[rollout.valid].all() for name, first in self._first.items())

    def _is_deaf(self, rollout: Rollout) -> bool | None:
        """Training shows it only if the envs do not differ by chance either."""
        results = (*(rollout.inputs[name] for name in self._names), rollout.reward, rollout.ended)
        if len(rollout.continues) < 2 or not all(map(_is_alike, results)):
            return False
        return None if _is_alike(rollout.action) else True

    def _is_unreset(self, rollout: Rollout) -> bool | None:
        """An episode that ends as a new env begins says nothing."""
        if rollout.ended.any() and not rollout.finals:
            return False
        verdict = None
        for (step, env), final in rollout.finals.items():
            if any((final[name][0] != rollout.inputs[name][step + 1, env]).any() for name in self._names):
                return False
            if any((final[name][0] != first[env]).any() for name, first in self._first.items()):
                verdict = True
        return verdict


def _is_alike(grid: Array) -> bool:
    """Whether all envs have the same values, in [steps, envs, ...]."""
    return bool(np.all(grid == grid[:, :1]))
