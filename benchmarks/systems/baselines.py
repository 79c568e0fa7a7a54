"""Stable-Baselines3, and sb3-contrib and SBX, which have the same interface."""

import importlib
from typing import Any

import torch
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from systems.measuring import GOALS, Act, Figures, Pace, Race, mean_return, settings_of


def _greedy(model: Any) -> Act:
    state = None

    def act(observations: Any) -> Any:
        nonlocal state
        actions, state = model.predict(observations, state, deterministic=True)
        return actions

    return act


def _after_training(model: Any, call: Any) -> None:
    train = model.train

    def train_and_call(*args: Any, **kwargs: Any) -> None:
        train(*args, **kwargs)
        call()

    model.train = train_and_call


def _updates(model: Any) -> int:
    """The optimizer's own count. Reading JAX's also waits for the updates to end."""
    policy = model.policy
    for owner in (policy, getattr(policy, "critic", None)):
        if hasattr(owner, "optimizer") and owner.optimizer.state:
            return int(next(iter(owner.optimizer.state.values()))["step"])
    return int((getattr(policy, "qf_state", None) or policy.actor_state).step)


def speed(workload: str, seed: int, package: str) -> Figures:
    library, w = importlib.import_module(package), settings_of(workload)
    activations = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}
    if package == "sbx":
        from flax import linen

        activations = {"tanh": linen.tanh, "relu": linen.relu}
    envs, is_atari = w["actors"] * w["envs_per_actor"], workload == "pong"
    if is_atari:
        importlib.import_module("ale_py")
        env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", envs, seed), 4)
    else:
        if workload != "sac":
            torch.set_num_threads(1)  # It is faster so on small networks.
        env = make_vec_env(w["env"], envs, seed)
    common = {
        "policy": "CnnPolicy" if is_atari else "MlpPolicy",
        "env": env,
        "seed": seed,
        "device": "cpu",
        "policy_kwargs": {"net_arch": w["hidden"], "activation_fn": activations[w["activation"]]},
        **{name: w[name] for name in ("learning_rate", "gamma", "max_grad_norm")},
    }
    if "memory" in w:
        common["policy"] = "MlpLstmPolicy"
        common["policy_kwargs"]["lstm_hidden_size"] = w["memory_size"]
    if w["algorithm"] == "ppo":
        model = (library.RecurrentPPO if "memory" in w else library.PPO)(
            n_steps=w["rollout_steps"],
            batch_size=w["minibatch_size"],
            n_epochs=w["epochs"],
            gae_lambda=w["gae_lambda"],
            clip_range=w["clip"],
            vf_coef=w["value_weight"],
            ent_coef=w["entropy_weight"],
            **common,
        )
    elif w["algorithm"] == "sac":
        del common["max_grad_norm"]
        model = library.SAC(
            buffer_size=w["replay_capacity"],
            learning_starts=w["warmup_steps"],
            batch_size=w["batch_size"],
            train_freq=w["rollout_steps"],
            gradient_steps=w["rollout_steps"] * envs * w["samples_per_insert"] // w["batch_size"],
            tau=w["polyak_rate"],
            **common,
        )
    else:
        if package == "sbx":
            del common["max_grad_norm"]  # Its DQN cannot clip.
        steps_per_update = w["batch_size"] // w["samples_per_insert"]
        model = library.DQN(
            buffer_size=w["replay_capacity"],
            learning_starts=w["warmup_steps"],
            batch_size=w["batch_size"],
            train_freq=w["rollout_steps"],
            gradient_steps=w["rollout_steps"] * envs // steps_per_update,
            target_update_interval=w["target_every"] * steps_per_update,
            exploration_fraction=w["epsilon_steps"] / w["steps"],
            exploration_final_eps=w["epsilon_end"],
            **common,
        )
    pace = Pace()
    _after_training(model, lambda: pace.mark(model.num_timesteps, _updates(model)))
    model.learn(w["steps"])
    return pace.figures() | ({"return": mean_return(_greedy(model))} if w["env"] == "CartPole-v1" else {})


def score(workload: str, seed: int, package: str) -> Figures:
    """With the library's defaults. If those miss the goal, the time that its budget took counts."""
    race, library = Race(goal := GOALS[workload]), importlib.import_module(package)
    model = getattr(library, workload.split("-")[1].upper())("MlpPolicy", goal.env, seed=seed)

    def judge() -> None:
        if race.is_due(model.num_timesteps):
            race.is_won(model.num_timesteps, _greedy(model))

    _after_training(model, judge)
    model.learn(goal.budget, callback=lambda *_: "steps" not in race.figures)
    return race.figures if "steps" in race.figures else {"value": race.seconds, "missed": 1}
