"""What the user's loop has done to a run between its rounds, and the settings that follow from that."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from covey.actors.envs.calls import EnvCall
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.merging import build, require_applicable
from covey.cluster.planning.run_config import RunConfig
from covey.common.errors import CheckpointError, ConfigError
from covey.common.settings import having, plain
from covey.common.state import State
from covey.learners.algorithm import OF_THE_RATE, Algorithm
from covey.learners.team.settings import Team

RATE_SETTINGS = having(Algorithm, OF_THE_RATE)


@dataclass(frozen=True)
class Command:
    """A call on the envs, or new settings."""

    rounds: int
    """How many rounds came before it."""
    call: EnvCall | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    def to_state(self) -> State:
        call = self.call and vars(self.call.concealed())
        return {"rounds": self.rounds, "call": call, "settings": self.settings}

    @classmethod
    def of(cls, state: State) -> "Command":
        for name in state["settings"].keys() & {"network", "memory"}:  # It would run without being trusted.
            raise CheckpointError(f"The checkpoint says that the run's loop changed {name}, which none can.")
        return cls(state["rounds"], state["call"] and EnvCall(**state["call"]), dict(state["settings"]))


def env_calls(commands: Iterable[Command]) -> list[EnvCall]:
    return [command.call.revealed() for command in commands if command.call]


def steered_settings(commands: Iterable[Command]) -> dict[str, Any]:
    """The latest value of each setting that was changed."""
    return {name: value for command in commands for name, value in command.settings.items()}


def with_settings(
    experiment: Experiment, settings: Mapping[str, Any], given: Iterable[str] = ()
) -> Algorithm:
    algorithm, run = experiment.algorithm, experiment.run
    if not settings:
        return algorithm
    changed = build(type(algorithm), {**algorithm.values(), **settings}, list(given))
    return changed.fit(experiment.spaces, run.anneal_steps or run.steps)


def to_build_from(experiment: Experiment, settings: Mapping[str, Any]) -> Experiment:
    """It keeps the first learning rate, so that further optimizers keep their proportion to that."""
    others = {name: value for name, value in settings.items() if name not in RATE_SETTINGS}
    return replace(experiment, algorithm=with_settings(experiment, others))


def checked_change(
    experiment: Experiment, earlier: Mapping[str, Any], asked: Mapping[str, Any]
) -> dict[str, Any]:
    """Those of the `asked` settings that differ from the ones in force, as plain values."""
    kind = type(experiment.algorithm)
    if kind is Team:
        raise ConfigError("With several policies, settings change on a resume. Stop the run, and resume it.")
    require_applicable(asked, kind, ["algorithm", "env", *RunConfig.model_fields])
    for name in asked:
        if name in ("seed", "algorithm", "network", "memory", *kind.fixed_settings, *kind.initial_settings):
            raise ConfigError(f"{name} cannot change during a run. Start a new run to change it.")
        if name not in kind.model_fields:
            raise ConfigError(
                f"{name} is a setting of the run, and only the algorithm's can change between rounds. Stop "
                "the run, and resume it with the new value."
            )
    before = with_settings(experiment, earlier)
    after = with_settings(experiment, {**earlier, **asked}, given=asked)
    changed = {name: getattr(after, name) for name in asked if getattr(after, name) != getattr(before, name)}
    if after.replay() != before.replay():
        culprits = [
            n for n in changed if before.model_copy(update={n: changed[n]}).replay() != before.replay()
        ]
        raise ConfigError(
            f"{' and '.join(culprits or changed)} cannot change between rounds, since the replay is built "
            "from it. Stop the run, and resume it with the new value."
        )
    return plain(changed)
