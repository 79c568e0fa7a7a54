"""RLlib, on a private Ray like covey's. On two cores it does best with no remote env runner."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from covey.cluster.hosting.local_ray import local_ray
from systems.measuring import Act, Figures, Pace, mean_return, settings_of

MAX_SECONDS = 15
"""A speed is steady long before RLlib would reach the workload's budget. Its return is as of then."""


def _iterations(config: Any, seed: int) -> Iterator[tuple[int, Act]]:
    torch.set_num_threads(1)
    algorithm = config.environment("CartPole-v1").debugging(seed=seed, log_level="ERROR").build_algo()

    @torch.no_grad()
    def greedy(observations: Any) -> Any:
        outputs = algorithm.get_module().forward_inference({"obs": torch.tensor(observations)})
        return outputs["actions"] if "actions" in outputs else outputs["action_dist_inputs"].argmax(1)

    while True:
        yield int(algorithm.train()["num_env_steps_sampled_lifetime"]), greedy


def _config(w: dict[str, Any]) -> Any:
    from ray.rllib.algorithms.dqn import DQNConfig
    from ray.rllib.algorithms.ppo import PPOConfig

    envs = w["actors"] * w["envs_per_actor"]
    model = {"fcnet_hiddens": w["hidden"], "fcnet_activation": w["activation"]}
    common = {"lr": w["learning_rate"], "gamma": w["gamma"], "grad_clip": w["max_grad_norm"]}
    if w["algorithm"] == "ppo":
        model["vf_share_layers"] = False
        config = PPOConfig().training(
            train_batch_size_per_learner=envs * w["rollout_steps"],
            minibatch_size=w["minibatch_size"],
            num_epochs=w["epochs"],
            lambda_=w["gae_lambda"],
            clip_param=w["clip"],
            vf_loss_coeff=w["value_weight"],
            use_kl_loss=False,
            **common,
        )
    else:
        model["head_fcnet_hiddens"] = []
        config = DQNConfig().training(
            train_batch_size_per_learner=w["batch_size"],
            replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": w["replay_capacity"]},
            num_steps_sampled_before_learning_starts=w["warmup_steps"],
            target_network_update_freq=w["target_every"] * envs,
            epsilon=[[0, 1.0], [w["epsilon_steps"], w["epsilon_end"]]],
            training_intensity=w["samples_per_insert"],
            double_q=False,
            dueling=False,
            **common,
        )
        config.env_runners(rollout_fragment_length=w["rollout_steps"])
    return config.env_runners(num_env_runners=0, num_envs_per_env_runner=envs).rl_module(model_config=model)


def speed(workload: str, seed: int) -> Figures:
    w, pace, updates = settings_of(workload), Pace(), []
    register_optimizer_step_post_hook(lambda *_: updates.append(None))
    with local_ray(cpus=2):
        for steps, greedy in _iterations(_config(w), seed):
            pace.mark(steps, len(updates))
            if steps >= w["steps"] or pace.seconds > MAX_SECONDS:
                return pace.figures() | {"return": mean_return(greedy)}
    raise AssertionError("The iterations never end.")
