"""The envs of a run: a batch that is audited, saved and restored, and that takes the user's calls."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from covey.actors.envs.backends.step import Resuming
from covey.actors.envs.backends.vector import VectorEnvs
from covey.actors.envs.batch import EnvBatch
from covey.actors.envs.calls import EnvCall, repeat
from covey.actors.envs.restore.restoring import Restorer
from covey.actors.envs.restore.saved import WAY_OUT, Saved
from covey.actors.envs.restore.separately import SEPARATE, SeparateRestorer, is_separate, shared_among
from covey.actors.envs.restore.snapshots import Snapshots
from covey.common.state import Columns, State


def needs_replay(state: State) -> str | None:
    """Why the saved envs cannot simply be put back. One that exists only once is sent no old actions."""
    is_vector = "starts" in state["backend"]
    for env in Saved.of(state["backend"]["snapshot"]).envs:
        if problem := env.unsaved or env.hidden or env.simulator:
            return problem
        if env.replay and not is_vector:
            return "it holds something that only a replay of its episode would bring back"
    return None


class ResumableBatch(EnvBatch):
    """Call `start` or `set_state` first."""

    saves_separately = False
    """Whether `get_state` saves each env on its own. Set it before either."""
    was_audited = False
    """Whether the latest `audit` was one of those that look."""
    has_other_hashes = False
    """Whether the envs were restored from a process in which strings hashed differently."""

    def start(self, calls: Sequence[EnvCall] = ()) -> list[str]:
        """Returns why a run on these envs is not exact, if that is plain already.

        Envs that join a run get the `calls` that the others have had, and then begin another episode.
        """
        self.reset()
        factory = self.recipe.source.factory
        self.snapshots = Snapshots(self.envs, factory)
        self._separate = [Snapshots([env], factory) for env in self.envs if self.saves_separately]
        if calls:
            self._adopt(calls)
            with self.entropy:
                for env in self._each_env():
                    repeat(calls, env)
            self.reset()
        return self._inexact_because()

    def _adopt(self, calls: Sequence[EnvCall]) -> None:
        self._backend.calls = list(calls)
        for call in calls:
            call.keep_secrets()

    def _each_env(self) -> Iterator[Any]:
        for index, env in enumerate(self.envs):
            self.entropy.env = index
            yield env

    def call(self, call: EnvCall, keep: bool) -> list[Any]:
        """Without `keep`, the call must leave the envs as they are."""
        call.keep_secrets()
        with self.entropy:
            results = [result for env in self._each_env() for result in call.on(env)]
        if keep:
            self._backend.keep(call)
        return results

    def audit(self) -> list[str]:
        """Call after each round. Returns why a run on these envs is not exact, resumed or not."""
        for snapshots, _ in self._saving():
            self.was_audited = snapshots.audit.after_round()
        return self._inexact_because()

    def _saving(self) -> list[tuple[Snapshots, Sequence[Any]]]:
        if not self._separate:
            return [(self.snapshots, self.envs)]
        return [(own, [env]) for own, env in zip(self._separate, self.envs, strict=True)]

    def shared_object(self) -> str | None:
        """With `saves_separately`: something that two envs hold, and would each get a copy of."""
        return shared_among(self._separate)

    def _inexact_because(self) -> list[str]:
        reasons = [reason for own in (self.snapshots, *self._separate) for reason in own.audit.reasons]
        return [f"{self.recipe.source.name} is not reproducible: {one}" for one in dict.fromkeys(reasons)]

    def _counters(self) -> Columns:
        return {
            "returns": self.returns,
            "lengths": self.lengths,
            "steps": self._steps,
            "streak": self._streak,
            "crashed_at": self._crashed_at,
        }

    def get_state(self) -> State:
        counters = {name: array.copy() for name, array in self._counters().items()}
        backend = self._backend.get_state()
        saved = [snapshots.save(envs) for snapshots, envs in self._saving()]
        backend |= {SEPARATE: saved} if self._separate else {"snapshot": saved[0]}
        backend["entropy"] = self.entropy.get_state()
        return {"backend": backend, "inputs": self.inputs, **counters}

    def set_state(self, state: State, calls: Sequence[EnvCall] = ()) -> list[str]:
        """Returns why the restore is not exact, if it is not. Envs that are lost begin a new episode."""
        name = self.recipe.source.name
        if ("starts" in state["backend"]) != isinstance(self._backend, VectorEnvs):
            changed = "it was a vector env and is now a single one, or the other way round"
            return [f"{name} could not be restored: {changed}", *self.start(calls)]
        if self.recipe.source.instance and (problem := needs_replay(state)):
            self._backend.go_on_from(state["backend"])
            return [f"{name} could not be restored: {problem}. {WAY_OUT}", *self.start(calls)]
        self.saves_separately |= is_separate(state)
        self.start()
        self._adopt(calls)
        opening = self.inputs
        self.inputs = {part: np.array(column) for part, column in state["inputs"].items()}
        for counter, array in self._counters().items():
            array[:] = state[counter]
        restorer: Restorer
        if is_separate(state):
            resumed = list(zip(self._separate, map(Saved.of, state["backend"][SEPARATE]), strict=True))
            restorer = SeparateRestorer(resumed)
            saved = restorer.summary
        else:
            restorer, saved = Restorer(self.snapshots), Saved.of(state["backend"]["snapshot"])
            resumed = [(self.snapshots, saved)]
        with self._locating(ahead=0), self.entropy:
            resuming = Resuming(restorer, saved, opening, self.inputs, self.returns)
            restarted, reasons = self._backend.set_state(state["backend"], resuming)
            self.recipe.spaces.check(self.inputs)
        self.returns[restarted] = self.lengths[restarted] = 0
        for snapshots, own in resumed:
            snapshots.audit.resume(own)
            self.has_other_hashes |= own.string_hash not in (None, hash("covey"))
        unrestored = [f"{name} could not be restored: {reason}" for reason in dict.fromkeys(reasons)]
        return [*unrestored, *self._inexact_because()]
