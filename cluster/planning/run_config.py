"""The settings of a run, whatever its algorithm."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from covey.cluster.planning.data_setting import as_prefill
from covey.cluster.planning.schedule_rules import RULES, ScheduleRules
from covey.common.settings import Count, Real, Settings

Positive = Annotated[Count, Field(ge=1, le=10**15)]
Interval = Annotated[Count, Field(ge=0, le=10**15)]
Threads = Annotated[Count, Field(ge=1, le=1_024)]
Cpus = Annotated[Real, Field(ge=0, le=1_024)]
Seconds = Annotated[Real, Field(gt=0, le=10**7)]
_PLACEMENT = (
    "address",
    "wait_for_resources",
    "processes",
    "min_processes",
    *(f"{role}_{what}" for role in ("actor", "learner", "shard") for what in ("cpus", "resources")),
)


def _preset_name(value: Any) -> Any:
    if isinstance(value, bool):
        return "auto" if value else "off"
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) or callable(value) else value


def _wrapper(value: Any) -> Any:
    if not (isinstance(value, str) or callable(value)):
        raise ValueError("must be a wrapper's name, or a class or function that takes the env")
    return value


def _mask_origin(value: Any) -> Any:
    origin, dot, key = str(value).strip().partition(".")
    if (origin.lower(), bool(dot)) not in {
        ("info", bool(key)),
        ("method", False),
        ("observation", bool(key)),
    }:
        raise ValueError(
            "must be info, info.KEY, observation, observation.KEY, or method for env.action_masks()"
        )
    return origin.lower() + dot + key


def _tracker(value: Any) -> str:
    if (name := str(value).strip().lower()) not in ("wandb", "mlflow"):
        raise ValueError("must be wandb or mlflow")
    return name


def _processes(value: Any) -> int | str:
    if (word := str(value).strip().lower()) != "auto" and not (word.isdecimal() and int(word) > 0):
        raise ValueError("must be auto, or a whole number of at least 1")
    return word if word == "auto" else int(word)


def _names(value: Any) -> Any:
    listed = [value] if isinstance(value, str | int) else value
    return [str(name) for name in listed] if isinstance(listed, list | tuple) else value


def _opponent(value: Any) -> Any:
    word = str(value).strip().lower()
    return (
        word if word in ("random", "self") else os.fspath(value) if isinstance(value, os.PathLike) else value
    )


Opponent = Annotated[str, BeforeValidator(_opponent), Field(min_length=1)]
Wrappers = Annotated[tuple[Annotated[Any, BeforeValidator(_wrapper)], ...], BeforeValidator(_listed)]


class RunConfig(Settings):
    """Intervals and budgets count env steps, and fire at the first round that reaches them."""

    steps: Positive = 100_000
    """The budget, over all actors."""
    anneal_steps: Positive | None = None
    """The steps that schedules run over. Default: the first budget."""
    seed: Annotated[Count, Field(ge=0, lt=2**63)] = 0
    """Every random draw of the run comes from this."""
    dir: str | None = None
    """The run directory: a new path, or a pyarrow filesystem URI. Default: runs/ALGORITHM-ENV-TIME."""
    preset: Annotated[str, BeforeValidator(_preset_name)] = "auto"
    """Shipped settings that take the defaults' place: auto for the env's own, off, or a preset's name."""
    init_from: str | None = None
    """A run or policy file whose weights to start from. It also gives the algorithm, env and network."""
    prefill: Annotated[Any, BeforeValidator(as_prefill)] = None
    """Episodes to load into the replay before the first step: any data that a fit takes. As a flag:
    --prefill DATA, once for each."""

    env_args: dict[str, Any] = Field(default={})
    """Keyword arguments for the env. As a flag: --env-arg KEY=VALUE, once for each. Give a secret with
    --env-secret KEY=VARIABLE, or in the table env_secrets, and only the variable's name is stored."""
    env_entry_point: str | None = None
    """Where an id that your own code registers comes from, for later commands. Covey fills it in."""
    wrappers: Wrappers = ()
    """Wrappers around each env, innermost first: module:Name, file.py:Name or the name of one of
    Gymnasium's, with any literal arguments in brackets. As a flag: --wrapper REF, once for each."""
    native_envs: bool = True
    """Use the env's native vector form if it has one."""
    autoreset: Literal["next-step", "same-step"] | None = None
    """When a vector env that declares no autoreset mode begins the next episode. Default: found by trying."""
    action_mask: bool = True
    """Apply the env's action mask, if it gives one."""
    action_mask_from: Annotated[str, BeforeValidator(_mask_origin)] = "info"
    """Where the mask is: info for info['action_mask'], observation for observation['action_mask'],
    info.KEY or observation.KEY for another entry, or method for env.action_masks(). If info has none, a new
    run looks in the other places."""
    frame_stack: Annotated[Count, Field(ge=1, le=256)] | None = None
    """Declares that observations are stacks of this many frames. Default: that of FrameStackObservation."""
    clip_rewards: bool | None = None
    """Learn from rewards clipped to [-1, 1]. Reported returns stay the env's own. Default: for Atari."""

    train_agents: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_names)] = ()
    """In a PettingZoo env, the agents that learn, by name or prefix. Default: all."""
    opponent: Opponent | None = None
    """Who plays the other agents: random, self, or a run or policy file. Default: self in a turn-based env
    without train_agents, and else random."""
    agent_id: bool = False
    """Tell the policy which agent it plays."""
    self_play_pool: Annotated[Count, Field(ge=0, le=1_000)] | None = None
    """The most earlier policies that self-play keeps. Default: 10."""
    self_play_every: Positive | None = None
    """Steps between two policies that join the pool. Default: a fiftieth of the budget."""
    self_play_newest: Annotated[Real, Field(ge=0, le=1)] | None = None
    """The share of games against the newest policy, and not one from the pool. Default: 0.5."""

    actors: Annotated[Count, Field(ge=1, le=1_024)] = 1
    """Batches of envs. Each has a process of its own, unless processes says otherwise."""
    envs_per_actor: Annotated[Count, Field(ge=1, le=16_384)] = 8
    """Envs that an actor steps as one batch. Each learning agent of a parallel env counts as one."""
    rollout_steps: Annotated[Count, Field(ge=1, le=100_000)] = 64
    """Steps of each env in one round."""
    processes: Annotated[int | str, BeforeValidator(_processes)] = "auto"
    """How many processes step the envs, from 1 to one for each env. It never changes the weights. auto is one
    for each actor, and more if the envs are slow and there is room."""
    min_processes: Annotated[Count, Field(ge=1)] | None = None
    """On a cluster, the fewest that a run goes on with, or else waits for. Default: all at the start, and 1
    after the loss of a node."""
    shards: Annotated[Count, Field(ge=1, le=256)] | None = None
    """Processes that hold the replay, for an algorithm that has one. Default: 1."""
    schedule: Literal["lockstep", "async"] = "lockstep"
    """lockstep is reproducible. async is not, but waits for no straggler and replaces workers on the fly."""
    lag: Annotated[Count, Field(ge=0, le=16)] = 1
    """Rounds by which the actors' weights trail the learner's. With 0 they take turns. Under async,
    older rollouts are dropped, and PPO's default is 4."""
    sample_slack: Positive | None = None
    """Under async, the samples that the learner may owe before actors wait. Default: two rounds' worth."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the learner runs. auto takes a GPU if there is one."""
    actor_device: Literal["cpu", "cuda"] = "cpu"
    """Where the actors' forward passes run. A GPU pays only for a large network. The bits depend on it."""
    compile: bool | None = None
    """Compile the update into one graph. It costs some seconds at the start, and needs a C++ compiler.
    Default: on if the budget's updates will repay that."""
    deterministic: bool = True
    """On a GPU, use deterministic kernels. Without them it is faster, and not reproducible."""
    inline: bool = False
    """Run everything in this process, without Ray. The weights come out the same."""
    address: str | None = None
    """A Ray cluster to join: HOST:PORT, auto, or local for none. Default: the job's cluster, the caller's
    Ray, or else a private local one."""
    actor_cpus: Cpus = 1.0
    """Ray CPUs for each process that steps envs."""
    learner_cpus: Cpus = 1.0
    """Ray CPUs that the learner reserves."""
    shard_cpus: Cpus = 0.0
    """Ray CPUs that each shard reserves."""
    actor_resources: tuple[str, ...] = ()
    """More for each such process, as NAME=AMOUNT: GPU, memory in bytes, or your cluster's own."""
    learner_resources: tuple[str, ...] = ()
    """Likewise for the learner. GPU=0.5 shares a GPU."""
    shard_resources: tuple[str, ...] = ()
    """Likewise for each shard."""
    wait_for_resources: Annotated[Real, Field(ge=0, le=10**7)] = 0.0
    """Seconds to wait for a cluster that is too small to grow."""
    actor_threads: Threads = 1
    """Torch and BLAS threads of each actor. The bits depend on it."""
    learner_threads: Threads | None = None
    """Torch threads of the learner. The bits depend on it. Default: 1, or up to 8 for a heavy network."""

    eval_every: Interval | None = None
    """Steps between evaluations; 0 for none. Default: a tenth of the budget, within 5k and 250k;
    with stop_at_return, a fifth of that."""
    eval_episodes: Annotated[Count, Field(ge=1, le=10_000)] = 10
    """Episodes in one evaluation. Against an opponent, the default is 100."""
    eval_opponent: Opponent | None = None
    """Who plays the other agents in an evaluation: as for opponent. Default: random."""
    eval_stochastic: bool | None = None
    """Whether the policy samples its actions, in evaluation and afterwards. DQN then acts at random 5% of the
    time. Default: if that is clearly better than greedy ones."""
    eval_env_args: dict[str, Any] = Field(default={})
    """Arguments on top of env_args, for evaluation only. As a flag: --eval-env-arg KEY=VALUE."""
    eval_envs: Annotated[Count, Field(ge=1, le=10_000)] = 32
    """The most envs that an evaluation has open at once."""
    eval_max_steps: Positive | None = None
    """The step at which an evaluation episode is cut short, which leaves the evaluation without a score.
    Default: 30k if episodes seem endless, and else 1M."""
    eval_lag: Annotated[Count, Field(ge=0, le=1_000)] = 8
    """Rounds after which an evaluation's result is read. Several evaluators may get longer."""
    eval_video: bool = False
    """Show an episode of each evaluation in TensorBoard."""
    stop_at_return: Real | None = None
    """End the run with the first policy that reaches this mean return, and clearly so on fresh episodes."""

    checkpoint_every: Interval | None = None
    """Steps between checkpoints; 0 for none by steps. Default: a tenth of the budget, within 5k and 250k,
    and on an evaluation."""
    checkpoint_seconds: Annotated[Real, Field(ge=0, le=10**7)] = 600.0
    """The longest time between two checkpoints; 0 for no limit. It never changes the weights."""
    checkpoint_share: Annotated[Real, Field(gt=0, le=1)] | None = None
    """Checkpoints by steps are left out as needed to keep the saving of envs under this share of the time.
    Default: 0.1, or with checkpoint_every 1, for no limit."""
    checkpoint_replay: bool = True
    """Save the replay, and load it on resume. Without it, a resume warms up again and is not exact."""
    witness: bool = True
    """After the last checkpoint, play the next rounds for a resume to compare with. Turn it off for an env
    that must not be stepped needlessly."""
    keep_last: Annotated[Count, Field(ge=1)] = 2
    """How many of the newest checkpoints are kept."""
    keep_best: Literal["max", "min", "off"] = "max"
    """Also keep the checkpoint at which keep_metric was highest, or lowest."""
    keep_metric: str = "eval/episodic_return"
    """The TensorBoard tag that keep_best goes by."""
    round_timeout: Seconds = 600.0
    """Seconds that a worker may take over one call before it is replaced."""
    start_timeout: Seconds = 300.0
    """Seconds that a worker may take to start and to make its envs. To restore them it also gets
    round_timeout."""
    storage_timeout: Seconds = 60.0
    """Seconds for which a failing checkpoint write is tried again."""
    max_recoveries: Annotated[Count, Field(ge=0)] = 5
    """Recoveries in a row, with no new checkpoint between them, before the run fails."""
    max_env_error_rate: Annotated[Real, Field(ge=0, le=1)] = 0.01
    """The share of episodes in which one and the same error of the env may recur before the run fails."""

    log_every: Positive | None = None
    """Steps between reports. Default: a thousandth of the budget, and at least 1k."""
    info_metrics: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_listed)] = ()
    """Entries of an episode's last info to log, as train/KEY and eval/KEY. As a flag: --info-metric KEY,
    once for each."""
    log_file: str = "experiment.log"
    """The log of the driver and the workers: a name in the run directory, a path, or 'off'."""
    tensorboard: bool = True
    """Write TensorBoard events."""
    track: Annotated[tuple[Annotated[str, BeforeValidator(_tracker)], ...], BeforeValidator(_listed)] = ()
    """Also send the config and the metrics to wandb or mlflow. As a flag: --track NAME, once for each."""
    progress: bool = True
    """Show progress and a summary."""

    def unused(self) -> dict[str, str]:
        unused: dict[str, str] = {}
        if self.inline:
            ray_only = (*_PLACEMENT, "round_timeout", "start_timeout", "max_recoveries")
            unused |= dict.fromkeys(ray_only, "with inline, which does without Ray")
        unused |= dict.fromkeys(self.rules.unused, f"with schedule = '{self.schedule}'")
        if self.device == "cpu":
            unused["deterministic"] = "with device = 'cpu'"
        if self.eval_every == 0:
            # The other settings of evaluation still serve `covey eval`.
            evaluating = ("eval_episodes", "eval_max_steps", "eval_lag", "eval_video", "stop_at_return")
            unused |= dict.fromkeys(evaluating, "with eval_every = 0")
        if not self.action_mask:
            unused["action_mask_from"] = "with action_mask off"
        if self.opponent not in (None, "self"):
            of_self_play = ("self_play_pool", "self_play_every", "self_play_newest")
            unused |= dict.fromkeys(of_self_play, "unless the opponent is 'self'")
        if self.keep_best == "off":
            unused["keep_metric"] = "with keep_best = 'off'"
        return unused

    @property
    def rules(self) -> ScheduleRules:
        return RULES[self.schedule]

    @property
    def first_processes(self) -> int:
        """How many step the envs until anything has been measured."""
        return self.processes if isinstance(self.processes, int) else self.actors

    @property
    def least_processes(self) -> int:
        """Actors that need resources stay apart by default, since a process has only one's."""
        return self.min_processes or (self.actors if self.actor_resources else 1)

    @property
    def total_envs(self) -> int:
        return self.actors * self.envs_per_actor


LEAVE_WEIGHTS_ALONE = frozenset(
    {
        "steps",
        "dir",
        "preset",
        "env_entry_point",
        "init_from",
        "prefill",
        "deterministic",
        "inline",
        "device",
        "stop_at_return",
        "track",
        "witness",
        "start_timeout",
        "max_env_error_rate",
        *_PLACEMENT,
    }
    | {"round_timeout", "storage_timeout", "max_recoveries", "tensorboard", "progress", "info_metrics"}
    | {name for name in RunConfig.model_fields if name.startswith(("eval_", "checkpoint_", "keep_", "log_"))}
)
"""Settings that a resume can change and stay exact. The device counts by what it turns out to be."""
