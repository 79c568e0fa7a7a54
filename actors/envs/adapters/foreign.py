"""Things that are taken for an env that covey can step, and are none."""

from typing import Any

from covey.common.errors import ConfigError

FOR_SEVERAL_AGENTS = "If the entries are for several agents, write the env as a PettingZoo ParallelEnv"

_JAX_VECTOR = "gymnasium.envs.functional_jax_env.FunctionalJaxVectorEnv"
_ADVICE = {
    "supersuit.vector.": (
        "one of SuperSuit's vector envs, which lay out a PettingZoo env's agents as if they were envs. Give "
        "the PettingZoo env itself, without pettingzoo_env_to_vec_env_v1 and concat_vec_envs_v1"
    ),
    "stable_baselines3.common.vec_env.": (
        "a VecEnv of Stable-Baselines3. Give the id or the function that makes one env, as you would to "
        "make_vec_env, and in place of n_envs set --envs-per-actor"
    ),
    _JAX_VECTOR: (
        "Gymnasium's FunctionalJaxVectorEnv, which drops the step of every other env whenever one resets. "
        "Give the id or a single env"
    ),
}
"""By how the name of a class or of one of its bases begins."""


def _bases(kind: Any) -> list[str]:
    return [f"{base.__module__}.{base.__name__}" for base in getattr(kind, "__mro__", ())]


def drops_steps(kind: Any) -> bool:
    return _JAX_VECTOR in _bases(kind)


def refuse_foreign(env: Any, opening: str) -> None:
    """`opening` says where `env` came from, as in "make gave"."""
    layers = [env]
    while (inner := getattr(layers[-1], "__dict__", {}).get("env")) is not None and inner not in layers:
        layers.append(inner)
    for start, advice in _ADVICE.items():
        for layer in layers:
            if any(name.startswith(start) for name in _bases(type(layer))):
                raise ConfigError(f"{opening} a {type(layer).__name__}. That is {advice}.")
