"""`covey import`: a model of Stable-Baselines3 as a run."""

from typing import Any

from covey.actors.envs.source import EnvLike
from covey.checking import require_env_settings
from covey.cluster.observers.events import Result
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.merging import given_settings
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.run import running
from covey.cluster.rundir.reading import read_run_config, write_run_config
from covey.cluster.rundir.storage import open_folder_of, open_storage, path_of
from covey.common.errors import ConfigError
from covey.common.locations import Location, without_password
from covey.common.seeding import Globals
from covey.common.state import Columns
from covey.common.trust import trusts_all
from covey.learners.registry import BUILT_IN


def import_model(
    model: Location,
    env: EnvLike,
    *,
    dir: Location | None = None,
    vec_normalize: Location | None = None,
    trust: bool = False,
    **settings: Any,
) -> Result:
    """Make a run, stopped at step 0, whose policy is a Stable-Baselines3 PPO, DQN or SAC model.

    Args:
        model: The `.zip` file that `model.save` wrote.
        env: The one that it was trained on.
        vec_normalize: The file of its `VecNormalize`. That is a pickle, and so needs `trust`.
        settings: Those of a run that make the env, such as `env_args` and `wrappers`.
    """
    require_env_settings(settings, "An import")
    if vec_normalize is not None and not (trust or trusts_all()):
        raise ConfigError(
            f"{without_password(vec_normalize)} is a pickle, so opening it can run any code. If you trust "
            "where it came from, pass --trust (in Python, trust=True)."
        )
    content, statistics = _content(model), None if vec_normalize is None else _content(vec_normalize)
    from covey.learners.sb3 import Model

    found = Model.read(content, without_password(model), statistics)
    own = {**BUILT_IN[found.algorithm].tuning_defaults, **found.settings()}
    quiet = {"inline": True, "progress": False, "witness": False}
    given = given_settings(found.algorithm, env, dir=dir, preset="off", **own, **quiet, **settings)

    def weights(experiment: Experiment) -> Columns:
        with Globals(0).active():
            fresh = experiment.algorithm.policy(experiment.spaces).get_weights()
        return found.weights(experiment.spaces, fresh)

    with running(given, weights=weights) as run:
        run.stop(f"it was imported from {found.name}")
    storage = open_storage(run.dir if dir is None else dir)
    usual = {name: RunConfig.model_fields[name].default for name in quiet}
    write_run_config(storage, read_run_config(storage) | usual)  # A resume is no import.
    return run.result


def _content(location: Location) -> bytes:
    storage, name = open_folder_of(location)
    if not storage.exists(name):
        hint = f" Did you mean {name}.zip?" * storage.exists(f"{name}.zip")
        raise ConfigError(f"There is no file {path_of(storage, name)}.{hint}")
    return storage.read(name)
