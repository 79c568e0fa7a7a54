"""rejax, whose env and updates are one XLA program."""

from typing import Any

import jax
import rejax
from flax import linen

from systems.measuring import Figures, Pace, mean_return, settings_of

SPANS = 20
"""A run is cut into this many calls of one compiled loop."""


def _algorithm(w: dict[str, Any]) -> Any:
    envs = w["actors"] * w["envs_per_actor"]
    layers = {"hidden_layer_sizes": tuple(w["hidden"])}
    activation = {"activation": w["activation"]}
    common = {
        "num_envs": envs,
        "total_timesteps": w["steps"],
        "max_grad_norm": w["max_grad_norm"] or float("inf"),
        **{name: w[name] for name in ("env", "learning_rate", "gamma")},
    }
    if w["algorithm"] == "ppo":
        return rejax.PPO.create(
            agent_kwargs=layers | activation,
            num_steps=w["rollout_steps"],
            num_minibatches=envs * w["rollout_steps"] // w["minibatch_size"],
            num_epochs=w["epochs"],
            gae_lambda=w["gae_lambda"],
            clip_eps=w["clip"],
            vf_coef=w["value_weight"],
            ent_coef=w["entropy_weight"],
            **common,
        )
    common |= {
        "agent_kwargs": activation,
        "buffer_size": w["replay_capacity"],
        "fill_buffer": w["warmup_steps"],
        "batch_size": w["batch_size"],
        "num_epochs": envs * w["samples_per_insert"] // w["batch_size"],
    }
    if w["algorithm"] == "sac":
        return rejax.SAC.create(polyak=1 - w["polyak_rate"], **layers, **common)
    dqn = rejax.DQN.create(
        ddqn=False,
        polyak=0.0,
        target_update_freq=w["target_every"] * w["batch_size"] // w["samples_per_insert"],
        eps_end=w["epsilon_end"],
        exploration_fraction=w["epsilon_steps"] / w["steps"],
        **common,
    )
    return dqn.replace(agent=dqn.agent.clone(**layers))  # `create` takes no sizes.


def _greedy(algorithm: Any, state: Any, observations: Any) -> Any:
    if isinstance(algorithm, rejax.DQN):
        return algorithm.agent.apply(state.q_ts.params, observations).argmax(-1)

    def logits(policy: linen.Module) -> Any:
        return policy.action_logits(policy.features(observations))

    return algorithm.actor.apply(state.actor_ts.params, method=logits).argmax(-1)


def speed(workload: str, seed: int) -> Figures:
    w, pace = settings_of(workload), Pace()
    algorithm = _algorithm(w)
    state = algorithm.init_state(jax.random.PRNGKey(seed))
    iterations = w["steps"] // (SPANS * algorithm.num_envs * getattr(algorithm, "num_steps", 1))

    @jax.jit
    def span(state: Any) -> Any:
        return jax.lax.fori_loop(0, iterations, lambda _, state: algorithm.train_iteration(state), state)

    while state.global_step < w["steps"]:
        state = jax.block_until_ready(span(state))
        pace.mark(int(state.global_step), int((getattr(state, "q_ts", None) or state.actor_ts).step))
    if w["env"] != "CartPole-v1":
        return pace.figures()
    return pace.figures() | {"return": mean_return(lambda seen: _greedy(algorithm, state, seen))}
