"""The env that a shard keeps for hindsight. It is never stepped, and only says what goals are worth."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from covey.actors.envs.backends.seeded import close_quietly
from covey.actors.envs.calls import EnvCall, repeat
from covey.actors.envs.goals import Goals
from covey.cluster.planning.experiment import Experiment
from covey.common.seeding import Globals, derive_seed
from covey.common.state import Array
from covey.learners.replay.hindsight import Hindsight


class Relabelling:
    """It travels to the shard, which opens it. `calls` are those that the run's envs have had."""

    def __init__(self, experiment: Experiment, shard: int, calls: Sequence[EnvCall]) -> None:
        run, self._recipe = experiment.run, experiment.recipe
        self._source = replace(self._recipe.source, first_env_index=run.total_envs + run.eval_envs + shard)
        self._share, self._gamma = experiment.relabelled, experiment.algorithm.gamma
        self._calls, self._clips, self._seed = calls, run.clip_rewards, derive_seed(run.seed, "goals")
        self._env: Any = None

    def open(self) -> Hindsight:
        source, self._globals = self._source, Globals(self._seed)
        with self._globals.active():
            self._env = source.make(seed=self._seed)
            if not source.instance:  # That one is the actor's too.
                self._env.reset(seed=self._seed)
                repeat(self._calls, self._env)
            goals = Goals(self._env, source.name, self._recipe.spaces, self._recipe.arrays)

        def clipped(achieved: Array, desired: Array) -> Array:
            return goals.reward(achieved, desired).clip(-1, 1)

        return Hindsight(self._share, self._gamma, clipped if self._clips else goals.reward, goals.terminated)

    def call(self, call: EnvCall) -> None:
        """A curriculum may change what counts as reaching a goal."""
        if not self._source.instance:
            with self._globals.active():
                repeat([call], self._env)

    def close(self) -> None:
        close_quietly(self._env)
