"""The standard Atari preprocessing (Mnih et al., 2015; sticky actions from Machado et al., 2018)."""

from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import seeding
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, StickyAction


def is_atari(spec: EnvSpec) -> bool:
    return isinstance(spec.entry_point, str) and spec.entry_point.startswith("ale_py")


def make_atari(spec: EnvSpec, args: dict[str, Any]) -> gym.Env[Any, Any]:
    """Up to 30 no-ops, 4 frames a step, 84x84 grey, stacked by 4. Rewards are the game's own."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    settings = {**spec.kwargs, **args}
    if settings.get("obs_type") == "ram":
        return gym.make(spec, disable_env_checker=True, **args)
    overrides: dict[str, Any] = {"frameskip": 1, "repeat_action_probability": 0.0}
    env: gym.Env[Any, Any] = _QuickSeeding(gym.make(spec, disable_env_checker=True, **(args | overrides)))
    if stickiness := settings.get("repeat_action_probability", 0.25):
        env = StickyAction(env, stickiness)
    return FrameStackObservation(AtariPreprocessing(env, frame_skip=args.get("frameskip", 4)), 4)


class _QuickSeeding(gym.Wrapper[Any, Any, Any, Any]):
    """Seeds an episode without loading the ROM again, which is what a seeded reset of ALE does.

    The emulator is kept deterministic and put back to one state. All chance is in the no-ops and the
    sticky actions, which draw from `np_random`.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        env.reset(seed=0)
        self._game = cast(Any, env.unwrapped)
        self._switched_on = self._game.clone_state(include_rng=True)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        if seed is not None:
            self._game.np_random, _ = seeding.np_random(seed)
            self._game.restore_state(self._switched_on)
        return self.env.reset(options=options)
