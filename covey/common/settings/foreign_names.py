"""The names that Stable-Baselines3 and RLlib have for settings, so that an error can give covey's.

They are never taken in their place: many have another unit or default. docs/migrating.md has the details.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple


class Counterpart(NamedTuple):
    setting: str
    foreign: str
    """The other libraries' names for it, with spaces between."""
    caveat: str = ""


_ROUND = "A round has actors x envs_per_actor x rollout_steps steps."

COUNTERPARTS = (
    Counterpart("learning_rate", "lr"),
    Counterpart("max_grad_norm", "grad_clip"),
    Counterpart("hidden", "net_arch fcnet_hiddens"),
    Counterpart("hidden", "policy_kwargs", "That is its net_arch; see also activation and network."),
    Counterpart("activation", "activation_fn fcnet_activation"),
    Counterpart("normalize_observations", "norm_obs"),
    Counterpart("normalize_rewards", "norm_reward"),
    # DQN
    Counterpart("batch_size", "minibatch_size train_batch_size train_batch_size_per_learner"),
    Counterpart("replay_capacity", "buffer_size"),
    Counterpart("warmup_steps", "learning_starts num_steps_sampled_before_learning_starts"),
    Counterpart(
        "samples_per_insert",
        "train_freq gradient_steps",
        "It is batch_size x gradient_steps / (train_freq x n_envs).",
    ),
    Counterpart("samples_per_insert", "training_intensity"),
    Counterpart("n_step", "n_steps"),
    Counterpart("double", "double_q"),
    Counterpart("loss", "td_error_loss_fn"),
    Counterpart(
        "polyak_rate", "tau", "DQN, unlike SAC, also needs target_update = 'polyak' if tau is below 1."
    ),
    Counterpart(
        "target_every",
        "target_update_interval target_network_update_freq",
        "It counts updates, not env steps.",
    ),
    Counterpart("epsilon_start", "exploration_initial_eps"),
    Counterpart("epsilon_end", "exploration_final_eps"),
    Counterpart("epsilon_steps", "exploration_fraction", "It counts steps, not a share of the budget."),
    # PPO
    Counterpart("minibatch_size", "batch_size"),
    Counterpart("epochs", "n_epochs num_epochs"),
    Counterpart("gae_lambda", "lambda_ lambda"),
    Counterpart("clip", "clip_range clip_param"),
    Counterpart("value_clip", "clip_range_vf"),
    Counterpart("value_weight", "vf_coef vf_loss_coeff"),
    Counterpart("entropy_weight", "ent_coef entropy_coeff"),
    Counterpart("normalize_advantages", "normalize_advantage"),
    Counterpart("shared_tower", "vf_share_layers"),
    Counterpart("initial_std", "log_std_init", "It is exp(log_std_init)."),
    # SAC
    Counterpart("temperature", "ent_coef", "Leave it out to have it learned."),
    Counterpart("initial_temperature", "initial_alpha"),
    Counterpart("quantiles", "n_quantiles"),
    Counterpart("dropped_quantiles", "top_quantiles_to_drop_per_net"),
    # The run
    Counterpart("steps", "total_timesteps"),
    Counterpart("actors", "num_env_runners"),
    Counterpart("envs_per_actor", "n_envs num_envs_per_env_runner"),
    Counterpart("rollout_steps", "n_steps rollout_fragment_length"),
    Counterpart("rollout_steps", "train_batch_size train_batch_size_per_learner", _ROUND),
    Counterpart("env_args", "env_kwargs env_config"),
    Counterpart("env_args", "max_episode_steps", "Give max_episode_steps as an argument of the env."),
    Counterpart("eval_every", "eval_freq evaluation_interval", "It counts the steps of all envs."),
    Counterpart("eval_episodes", "n_eval_episodes evaluation_duration"),
    Counterpart("checkpoint_every", "save_freq", "It counts the steps of all envs."),
    Counterpart("dir", "tensorboard_log"),
    Counterpart("progress", "verbose progress_bar"),
)
"""Where a name has two meanings, the first that applies wins."""


def counterpart(name: str, known: Collection[str]) -> Counterpart | None:
    """One that is among the `known` settings, if there is such a one."""
    found = [one for one in COUNTERPARTS if name in one.foreign.split()]
    return next((one for one in found if one.setting in known), found[0] if found else None)


def translate(
    name: str, known: Collection[str], show: Callable[[str], str] = repr, only_known: bool = False
) -> str:
    """A sentence with covey's name for a setting, to append to a message; empty if there is none."""
    found = counterpart(name, known)
    if found is None:
        return ""
    if found.setting in known:
        return f" Covey's name for it is {show(found.setting)}. {found.caveat}".rstrip()
    return "" if only_known else f" Covey's name for it is {show(found.setting)}, which does not apply here."
