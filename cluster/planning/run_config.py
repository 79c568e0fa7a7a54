"""The settings of a run, whatever its algorithm."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from covey.cluster.planning.data_setting import as_data
from covey.common.settings import FIXED, Count, Items, Names, Real, Settings, Trait, having
from covey.learners.algorithm import Algorithm

Positive = Annotated[Count, Field(ge=1, le=10**15)]
Interval = Annotated[Count, Field(ge=0, le=10**15)]
Threads = Annotated[Count, Field(ge=1, le=1_024)]
Cpus = Annotated[Real, Field(ge=0, le=1_024)]
Seconds = Annotated[Real, Field(gt=0, le=10**7)]

KEEPS_WEIGHTS = Trait("A resume can change it and stay exact.")
IMMATERIAL = Trait("It changes neither what a run learns nor how that is judged.", (KEEPS_WEIGHTS,))
ON_RAY = Trait("It is about this cluster and its processes, so it cannot apply inline.", (IMMATERIAL,))
NEW_ENVS = Trait("After a change, every env begins a new episode.")
NEW_LAYOUT = Trait("After a change, the replay's rows are divided among the shards anew.")
NEW_SCORE = Trait("After a change, scores cannot be compared with the earlier ones.")
FITS = Trait("A fit has a use for it.")
FITS_WITH_ENV = Trait("A fit has a use for it if it is given an env.", (FITS,))
NEEDS_REPLAY = Trait("It cannot apply to an algorithm without a replay.")
NEEDS_EVALUATION = Trait("It cannot apply without evaluations during the run.")
NEEDS_COPIES = Trait("It cannot apply to an env that exists only once.")
NEEDS_AGENTS = Trait("It cannot apply to an env with one agent.")
NEEDS_SELF_PLAY = Trait("It cannot apply unless the opponent is the policy itself.", (NEEDS_AGENTS,))


@dataclass(frozen=True)
class ScheduleRules:
    """What a schedule means for the settings. Planning asks these, and never for a schedule's name."""

    unused: tuple[str, ...]
    """The run settings that have no effect under it."""
    unused_with_replay: Mapping[str, str]
    """Those that have none if the algorithm has a replay, each with what to use instead."""
    defaults: Callable[[type[Algorithm]], Mapping[str, Any]]
    inexact_because: str | None
    """Why no run under it is exact, if none is."""


RULES = {
    "lockstep": ScheduleRules(
        unused=("sample_slack",), unused_with_replay={}, defaults=lambda kind: {}, inexact_because=None
    ),
    "async": ScheduleRules(
        unused=("inline", "eval_lag", "deterministic", "processes", "min_processes"),
        unused_with_replay={"lag": "sample_slack limits that"},
        defaults=lambda kind: kind.async_defaults,
        inexact_because="the async schedule depends on timing",
    ),
}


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
    if origin.lower() + dot not in (("info.", "observation.") if key else ("info", "observation", "method")):
        raise ValueError("must be info, info.KEY, observation, observation.KEY or method")
    return origin.lower() + dot + key


def _tracker(value: Any) -> str:
    if (name := str(value).strip().lower()) not in ("wandb", "mlflow"):
        raise ValueError("must be wandb or mlflow")
    return name


def _processes(value: Any) -> int | str:
    if (word := str(value).strip().lower()) != "auto" and not (word.isdecimal() and int(word) > 0):
        raise ValueError("must be auto, or a whole number of at least 1")
    return word if word == "auto" else int(word)


def _opponent(value: Any) -> Any:
    """One policy, a list of several, or either by agent. A flag gives the last as AGENT=POLICY."""
    named = list(value) if isinstance(value, list | tuple) else [value]
    pairs = [one.split("=", 1) for one in named if _names_an_agent(one)]
    if pairs and len(pairs) < len(named):
        raise ValueError("must name an agent for each policy, as AGENT=POLICY, or for none")
    if pairs:
        value = {agent: [one for other, one in pairs if other == agent] for agent, _ in pairs}
    if isinstance(value, Mapping):
        return {str(agent): _league(one) for agent, one in value.items()} or None
    return _league(value) if named and value is not None else None


def _names_an_agent(value: Any) -> bool:
    return isinstance(value, str) and bool(re.match(r"[\w-]+=", value)) and not os.path.exists(value)


def _league(value: Any) -> Any:
    league = list(map(_policy, value if isinstance(value, list | tuple) and value else [value]))
    return league if len(league) > 1 else league[0]


def _policy(value: Any) -> Any:
    if callable(value) or hasattr(value, "act"):
        return value
    if value == "":
        raise ValueError("must not be empty")
    if not isinstance(value, str | os.PathLike):
        raise ValueError("must be random, self, a run, a policy, a function, or a list of those")
    return word if (word := str(value).strip().lower()) in ("random", "self") else os.fspath(value)


Opponent = Annotated[Any, BeforeValidator(_opponent), Items("[AGENT=]POLICY")]
Wrappers = Annotated[tuple[Annotated[Any, BeforeValidator(_wrapper)], ...], BeforeValidator(_listed)]
MaskOrigin = Annotated[str, BeforeValidator(_mask_origin)]
Name = Annotated[str, Field(min_length=1)]
Agents = Annotated[Names, Items("NAME", is_repeated=False)]
Keys = Annotated[tuple[Name, ...], BeforeValidator(_listed)]
Trackers = Annotated[tuple[Annotated[str, BeforeValidator(_tracker)], ...], BeforeValidator(_listed)]
Resources = Annotated[tuple[str, ...], Items("NAME=AMOUNT", is_repeated=False)]


class RunConfig(Settings):
    """Intervals and budgets count env steps, and fire at the first round that reaches them."""

    steps: Annotated[Positive, KEEPS_WEIGHTS] = 100_000
    """The budget, over all actors."""
    anneal_steps: Positive | None = None
    """The steps that schedules run over. Default: the first budget."""
    seed: Annotated[Count, Field(ge=0, lt=2**63), FIXED, FITS] = 0
    """Every random draw of the run comes from this."""
    dir: Annotated[str | None, IMMATERIAL, FITS] = None
    """The run directory: a new path, or a pyarrow filesystem URI. Default: runs/ALGORITHM-ENV-TIME."""
    preset: Annotated[str, BeforeValidator(_preset_name), IMMATERIAL] = "auto"
    """Shipped settings that take the defaults' place: auto for the env's own, off, or a preset's name."""
    init_from: Annotated[str | None, KEEPS_WEIGHTS] = None
    """A run or policy file whose weights to start from. It also gives the algorithm, env and network."""
    prefill: Annotated[Any, BeforeValidator(as_data), Items("DATA"), KEEPS_WEIGHTS, NEEDS_REPLAY] = None
    """Episodes to load into the replay before the first step: any data that a fit takes, such as a Parquet
    file. As a flag: --prefill DATA, once for each."""
    demos: Annotated[Any, BeforeValidator(as_data), Items("DATA"), NEEDS_REPLAY] = None
    """Episodes that are kept for the whole run, and fill a share of each minibatch. It takes what prefill
    does. As a flag: --demos DATA, once for each."""
    demo_share: Annotated[Real, Field(gt=0, lt=1), NEEDS_REPLAY] = 0.5
    """The share of each minibatch that comes from them."""

    env_args: Annotated[dict[str, Any], Items("KEY=VALUE"), NEW_ENVS, FITS_WITH_ENV] = Field(default={})
    """Keyword arguments for the env. As a flag: --env-arg KEY=VALUE, once for each. Give a secret with
    --env-secret KEY=VARIABLE, or in the table env_secrets, and only the variable's name is stored."""
    env_entry_point: Annotated[str | None, IMMATERIAL, FITS_WITH_ENV] = None
    """Where an id that your own code registers comes from, for later commands. Covey fills it in."""
    wrappers: Annotated[Wrappers, Items("REF"), NEW_ENVS, NEW_SCORE, FITS_WITH_ENV] = ()
    """Wrappers around each env, innermost first: module:Name, file.py:Name or the name of one of
    Gymnasium's, with any literal arguments in brackets. As a flag: --wrapper REF, once for each."""
    native_envs: Annotated[bool, NEW_ENVS] = True
    """Use the env's native vector form if it has one."""
    single_instance: Annotated[bool | None, NEW_ENVS, NEW_SCORE, FITS_WITH_ENV] = None
    """The env can exist only once. It is built in your own process, and its training episodes give the
    scores. Default: for a simulator of Isaac Lab or rsl_rl."""
    autoreset: Literal["next-step", "same-step"] | None = None
    """When a vector env that declares no autoreset mode begins the next episode. Default: found by trying."""
    action_mask: Annotated[bool, FITS] = True
    """Apply the env's action mask, if it gives one."""
    action_mask_from: Annotated[MaskOrigin, NEW_ENVS, NEW_SCORE, FITS_WITH_ENV] = "info"
    """Where the mask is: info for info['action_mask'], observation for observation['action_mask'],
    info.KEY or observation.KEY for another entry, or method for env.action_masks(). If info has none, a new
    run looks in the other places."""
    frame_stack: Annotated[Count | None, Field(ge=1, le=256), FITS] = None
    """Declares that observations are stacks of this many frames. Default: that of FrameStackObservation."""
    clip_rewards: Annotated[bool | None, FITS] = None
    """Learn from rewards clipped to [-1, 1]. Reported returns stay the env's own. Default: for Atari."""
    clip_actions: Annotated[bool, FITS] = False
    """Clip recorded Box actions that lie outside their bounds, in a fit, prefill or demos. Off, they are
    refused."""

    train_agents: Annotated[Agents, NEW_ENVS, NEW_SCORE, FITS_WITH_ENV, NEEDS_AGENTS] = ()
    """In a PettingZoo env, the agents that learn, by name or prefix. Default: all."""
    policies: Annotated[Agents, FIXED, NEEDS_AGENTS] = ()
    """Groups of agents, by name or prefix, that each get a policy of their own. Default: one for each kind of
    spaces. The table policy.NAME of a config gives one its own settings."""
    opponent: Annotated[Opponent, NEW_ENVS, NEEDS_AGENTS] = None
    """Who plays the other agents: random, self, a run, a policy file or file.py:function. Each game draws
    one of several. Default: self in a turn-based env without train_agents, and else random."""
    agent_id: Annotated[bool, FITS_WITH_ENV, NEEDS_AGENTS] = False
    """Tell the policy which agent it plays."""
    self_play_pool: Annotated[Count | None, Field(ge=0, le=1_000), NEEDS_SELF_PLAY] = None
    """The most earlier policies that self-play keeps. Default: 10."""
    self_play_every: Annotated[Positive | None, NEEDS_SELF_PLAY] = None
    """Steps between two policies that join the pool. Default: a fiftieth of the budget."""
    self_play_newest: Annotated[Real | None, Field(ge=0, le=1), NEEDS_SELF_PLAY] = None
    """The share of games against the newest policy, and not one from the pool. Default: 0.5."""

    actors: Annotated[Count, Field(ge=1, le=1_024), NEW_LAYOUT, NEEDS_COPIES] = 1
    """Batches of envs. Each has a process of its own, unless processes says otherwise."""
    envs_per_actor: Annotated[Count, Field(ge=1, le=262_144), NEW_ENVS, NEW_LAYOUT] = 8
    """Envs that an actor steps as one batch. Each learning agent of a parallel env counts as one."""
    rollout_steps: Annotated[Count, Field(ge=1, le=100_000)] = 64
    """Steps of each env in one round."""
    processes: Annotated[int | str, BeforeValidator(_processes), ON_RAY, NEEDS_COPIES] = "auto"
    """How many processes step the envs, from 1 to one for each env. It never changes the weights. auto is one
    for each actor, and more if the envs are slow and there is room."""
    min_processes: Annotated[Count | None, Field(ge=1), ON_RAY, NEEDS_COPIES] = None
    """On a cluster, the fewest that a run goes on with, or else waits for. Default: all at the start, and 1
    after the loss of a node."""
    shards: Annotated[Count | None, Field(ge=1, le=256), NEW_LAYOUT, NEEDS_REPLAY] = None
    """The parts that the replay is held in, for an algorithm that has one. Default: 1."""
    learners: Annotated[Count, Field(ge=1, le=256)] = 1
    """The parts that each minibatch is cut into. They run on as many cores, GPUs and nodes as there is room
    for. The last bits of the weights depend on their number, and never on where they run."""
    learner_processes: Annotated[Count | None, Field(ge=1), ON_RAY] = None
    """The most processes that compute those parts. Default: one for each, and on one machine no more than it
    has cores."""
    schedule: Annotated[Literal["lockstep", "async"], NEW_ENVS, NEW_LAYOUT] = "lockstep"
    """lockstep is reproducible. async is not, but waits for no straggler and replaces workers on the fly."""
    lag: Annotated[Count, Field(ge=0, le=16), NEW_LAYOUT] = 1
    """Rounds by which the actors' weights trail the learner's. With 0 they take turns. Under async,
    older rollouts are dropped, and PPO's default is 4."""
    sample_slack: Annotated[Positive | None, NEEDS_REPLAY] = None
    """Under async, the samples that the learner may owe before actors wait. Default: two rounds' worth."""
    device: Annotated[Literal["auto", "cpu", "cuda"], IMMATERIAL, FITS] = "auto"
    """Where the learner runs. auto takes a GPU if there is one."""
    actor_device: Literal["cpu", "cuda"] = "cpu"
    """Where the actors' forward passes run. A GPU pays only for a large network, and a simulator's own is
    taken unasked. The bits depend on it."""
    compile: bool | None = None
    """Compile the update into one graph. It costs some seconds at the start, and needs a C++ compiler.
    Default: on if the budget's updates will repay that."""
    deterministic: Annotated[bool, IMMATERIAL, FITS] = True
    """On a GPU, use deterministic kernels. Without them it is faster, and not reproducible."""
    inline: Annotated[bool, IMMATERIAL] = False
    """Run everything in this process, without Ray. The weights come out the same."""
    address: Annotated[str | None, ON_RAY] = None
    """A Ray cluster to join: HOST:PORT, auto, or local for none. Default: the job's cluster, the caller's
    Ray, or else a private local one."""
    actor_cpus: Annotated[Cpus, ON_RAY] = 1.0
    """Ray CPUs for each process that steps envs."""
    learner_cpus: Annotated[Cpus, ON_RAY] = 1.0
    """Ray CPUs that each learner process reserves."""
    shard_cpus: Annotated[Cpus, ON_RAY] = 0.0
    """Ray CPUs that each shard reserves."""
    actor_resources: Annotated[Resources, ON_RAY] = ()
    """More for each such process, as NAME=AMOUNT: GPU, memory in bytes, or your cluster's own."""
    learner_resources: Annotated[Resources, ON_RAY] = ()
    """Likewise for the learner. GPU=0.5 shares a GPU."""
    shard_resources: Annotated[Resources, ON_RAY] = ()
    """Likewise for each shard."""
    wait_for_resources: Annotated[Real, Field(ge=0, le=10**7), ON_RAY] = 0.0
    """Seconds to wait for a cluster that is too small to grow."""
    actor_threads: Threads = 1
    """Torch and BLAS threads of each actor. The bits depend on it."""
    learner_threads: Annotated[Threads | None, FITS] = None
    """Torch threads of each learner. The bits depend on it. Default: 1, or 4 for one learner with a heavy
    network or hundreds of envs."""

    eval_every: Annotated[Interval | None, IMMATERIAL] = None
    """Steps between evaluations; 0 for none. Default: a tenth of the budget, within 5k and 250k;
    with stop_at_return, a fifth of that."""
    eval_episodes: Annotated[Count, Field(ge=1, le=10_000), KEEPS_WEIGHTS, NEEDS_EVALUATION] = 10
    """Episodes in one evaluation. Against an opponent, the default is 100."""
    eval_opponent: Annotated[Opponent, KEEPS_WEIGHTS, NEW_SCORE, NEEDS_AGENTS] = None
    """Who plays the other agents in an evaluation: as for opponent. Default: random."""
    eval_stochastic: Annotated[bool | None, KEEPS_WEIGHTS, NEW_SCORE] = None
    """Whether the policy samples its actions, in evaluation and afterwards. DQN then acts at random 5% of the
    time. Default: if that is clearly better than greedy ones."""
    eval_env_args: Annotated[dict[str, Any], Items("KEY=VALUE"), KEEPS_WEIGHTS, NEEDS_COPIES] = Field(
        default={}
    )
    """Arguments on top of env_args, for evaluation only. As a flag: --eval-env-arg KEY=VALUE."""
    eval_envs: Annotated[Count, Field(ge=1, le=10_000), KEEPS_WEIGHTS] = 32
    """The most envs that an evaluation has open at once."""
    eval_max_steps: Annotated[Positive | None, KEEPS_WEIGHTS, NEW_SCORE, NEEDS_EVALUATION, NEEDS_COPIES] = (
        None
    )
    """The step at which an evaluation episode is cut short, which leaves the evaluation without a score.
    Default: 30k if episodes seem endless, and else 1M."""
    eval_lag: Annotated[Count, Field(ge=0, le=1_000), IMMATERIAL, NEEDS_EVALUATION, NEEDS_COPIES] = 8
    """Rounds after which an evaluation's result is read. Several evaluators may get longer."""
    eval_video: Annotated[bool, IMMATERIAL, NEEDS_EVALUATION, NEEDS_COPIES] = False
    """Show an episode of each evaluation in TensorBoard."""
    stop_at_return: Annotated[Real | None, KEEPS_WEIGHTS, NEEDS_EVALUATION] = None
    """End the run with the first policy that reaches this mean return, and clearly so on fresh episodes."""

    checkpoint_every: Annotated[Interval | None, IMMATERIAL] = None
    """Steps between checkpoints; 0 for none by steps. Default: a tenth of the budget, within 5k and 250k,
    and on an evaluation."""
    checkpoint_seconds: Annotated[Real, Field(ge=0, le=10**7), IMMATERIAL] = 600.0
    """The longest time between two checkpoints; 0 for no limit. It never changes the weights."""
    checkpoint_share: Annotated[Real | None, Field(gt=0, le=1), IMMATERIAL] = None
    """Checkpoints by steps are left out as needed to keep the saving of envs under this share of the time.
    Default: 0.1, or with checkpoint_every 1, for no limit."""
    checkpoint_replay: Annotated[bool, IMMATERIAL, NEEDS_REPLAY] = True
    """Save the replay, and load it on resume. Without it, a resume warms up again and is not exact."""
    witness: Annotated[bool, IMMATERIAL] = True
    """After the last checkpoint, play the next rounds for a resume to compare with. Turn it off for an env
    that must not be stepped needlessly."""
    keep_last: Annotated[Count, Field(ge=1), IMMATERIAL] = 2
    """How many of the newest checkpoints are kept."""
    keep_best: Annotated[Literal["max", "min", "off"], IMMATERIAL] = "max"
    """Also keep the checkpoint at which keep_metric was highest, or lowest."""
    keep_metric: Annotated[str, IMMATERIAL] = "eval/episodic_return"
    """The TensorBoard tag that keep_best goes by."""
    round_timeout: Annotated[Seconds, ON_RAY] = 600.0
    """Seconds that a worker may take over one call before it is replaced."""
    start_timeout: Annotated[Seconds, ON_RAY] = 300.0
    """Seconds that a worker may take to start and to make its envs. To restore them it also gets
    round_timeout."""
    storage_timeout: Annotated[Seconds, IMMATERIAL] = 60.0
    """Seconds for which a failing checkpoint write is tried again."""
    max_recoveries: Annotated[Count, Field(ge=0), ON_RAY] = 5
    """Recoveries in a row, with no new checkpoint between them, before the run fails."""
    max_env_error_rate: Annotated[Real, Field(ge=0, le=1), IMMATERIAL] = 0.01
    """The share of episodes in which one and the same error of the env may recur before the run fails."""

    log_every: Annotated[Positive | None, IMMATERIAL] = None
    """Steps between reports. Default: a thousandth of the budget, and at least 1k."""
    info_metrics: Annotated[Keys, Items("KEY"), IMMATERIAL] = ()
    """Entries of an episode's last info to log, as train/KEY and eval/KEY. As a flag: --info-metric KEY,
    once for each."""
    log_file: Annotated[str, IMMATERIAL, FITS] = "experiment.log"
    """The log of the driver and the workers: a name in the run directory, a path, or 'off'."""
    tensorboard: Annotated[bool, IMMATERIAL, FITS] = True
    """Write TensorBoard events."""
    track: Annotated[Trackers, Items("wandb|mlflow"), IMMATERIAL, FITS] = ()
    """Also send the config and the metrics to wandb or mlflow. As a flag: --track NAME, once for each."""
    progress: Annotated[bool, IMMATERIAL, FITS] = True
    """Show progress and a summary."""

    def unused(self) -> dict[str, str]:
        unused: dict[str, str] = {}
        if self.inline:
            unused |= dict.fromkeys(having(RunConfig, ON_RAY), "with inline, which does without Ray")
        unused |= dict.fromkeys(self.rules.unused, f"with schedule = '{self.schedule}'")
        if self.single_instance:
            unused |= dict.fromkeys(having(RunConfig, NEEDS_COPIES), "on an env that exists only once")
        if not self.demos:
            unused["demo_share"] = "without demos"
        if self.learners == 1:
            unused["learner_processes"] = "with one learner"
        if self.device == "cpu":
            unused["deterministic"] = "with device = 'cpu'"
        if self.eval_every == 0:  # The other settings of evaluation still serve `covey eval`.
            unused |= dict.fromkeys(having(RunConfig, NEEDS_EVALUATION), "with eval_every = 0")
        if not self.action_mask:
            unused["action_mask_from"] = "with action_mask off"
        if self.opponent not in (None, "self"):
            unused |= dict.fromkeys(having(RunConfig, NEEDS_SELF_PLAY), "unless the opponent is 'self'")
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
    def most_learner_processes(self) -> int:
        return min(self.learners, self.learner_processes or self.learners)

    @property
    def least_processes(self) -> int:
        """Actors that need resources stay apart by default, since a process has only one's."""
        return self.min_processes or (self.actors if self.actor_resources else 1)

    @property
    def total_envs(self) -> int:
        return self.actors * self.envs_per_actor
