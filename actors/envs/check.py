"""`covey check`: try an env with random actions, and say what would trouble a run."""

import time
import traceback
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
from gymnasium import spaces

from covey.actors.envs.agents import others
from covey.actors.envs.batch import EnvBatch, EnvRecipe
from covey.actors.envs.restore.saved import WAY_OUT
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK
from covey.common.errors import EnvError
from covey.common.seeding import Globals
from covey.common.state import Array, Columns, decode, encode, take

ENVS = 2
MAX_STEPS = 2_000
MAX_SECONDS = 1.5


@dataclass
class Findings:
    steps_per_second: float | None = None
    episodes: int = 0
    is_reproducible: bool | None = None
    is_restorable: bool | None = None
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def random_actions(env_spaces: Spaces, inputs: Columns, count: int, generator: np.random.Generator) -> Array:
    """Legal ones, in the form that a policy gives."""
    return others.random_actions(env_spaces.actions, inputs.get(MASK), count, generator)


def check_env(recipe: EnvRecipe) -> Findings:
    findings = Findings()
    try:
        _try_out(replace(recipe, native=False), findings)
    except EnvError as error:
        findings.errors.append(str(error).partition(" Mend the env;")[0])
    except Exception:
        findings.errors.append(f"The env raised:\n{traceback.format_exc().rstrip()}")
    return findings


def _try_out(recipe: EnvRecipe, findings: Findings) -> None:
    generator, outside = np.random.default_rng(0), dict[str, str]()
    actions: list[Array] = []
    trace: list[int] = []
    seconds = 0.0
    with Globals(0).active(), closing(_open(recipe)) as envs:
        envs.start()
        opening = _digest(*envs.inputs.values())
        while len(actions) < MAX_STEPS and seconds < MAX_SECONDS:
            shown = take(envs.inputs, envs.games.is_present) if envs.games else envs.inputs
            outside = _outside_bounds(recipe.spaces, shown) | outside
            actions.append(random_actions(recipe.spaces, envs.inputs, envs.count, generator))
            started = time.perf_counter()
            trace.append(_step(envs, actions[-1]))
            seconds += time.perf_counter() - started
        findings.steps_per_second, findings.episodes = len(actions) * envs.count / seconds, len(envs.finished)
        envs.get_state()  # A checkpoint looks at all that the envs hold.
        reasons, unseeded = envs.audit(), list(envs.entropy.places)
        cautions = envs.snapshots.audit.cautions()

    findings.warnings += [f"A run will not be exact. {reason}." for reason in reasons]
    _try_again(recipe, opening, actions, trace, findings, reasons)
    if (
        unseeded
        and findings.is_reproducible
        and not _repeats_on_other_entropy(recipe, opening, actions, trace)
    ):
        findings.is_reproducible = False
        findings.warnings.append(
            f"It draws from a generator without a seed, made at {' or '.join(unseeded)}. In a run covey "
            "seeds that, but elsewhere the same seed gives other results. "
            "Call super().reset(seed=seed), and draw from self.np_random."
        )
    findings.warnings += cautions
    findings.warnings += outside.values()
    if not findings.episodes:
        findings.warnings.append(
            f"No episode ended in {len(actions):,} steps. If none ever does, add a time limit."
        )


def _try_again(
    recipe: EnvRecipe,
    opening: int,
    actions: list[Array],
    trace: list[int],
    findings: Findings,
    known: list[str],
) -> None:
    """The first half of the actions on new envs, and the second on envs that are restored from those."""
    half = len(actions) // 2
    with (worker := Globals(0)).active():
        envs = _open(recipe)
        envs.start()
        is_same = _digest(*envs.inputs.values()) == opening and _repeats(envs, actions[:half], trace[:half])
        saved = decode(encode(envs.get_state()), "the check")
        envs.close()
    findings.is_reproducible = is_same
    if not is_same:
        findings.is_restorable = False
        findings.warnings.append(
            "The same seed and actions gave other results. "
            "Call super().reset(seed=seed), and draw from self.np_random."
        )
        return
    with Globals(0).active():
        envs = _open(recipe)
        reasons = [reason for reason in envs.set_state(saved) if reason not in known]
    with worker.active(), closing(envs):
        if not reasons and not known and not _repeats(envs, actions[half:], trace[half:]):
            reasons.append(
                f"A restored copy went another way, through state that covey cannot see. {WAY_OUT}"
            )
    findings.is_restorable = not reasons and not known
    findings.warnings += [f"A resume will not be exact. {reason}." for reason in reasons]


def _repeats_on_other_entropy(
    recipe: EnvRecipe, opening: int, actions: list[Array], trace: list[int]
) -> bool:
    with Globals(0).active(), closing(_open(recipe, entropy_seed=1)) as envs:
        envs.start()
        return _digest(*envs.inputs.values()) == opening and _repeats(envs, actions, trace)


def _open(recipe: EnvRecipe, entropy_seed: int = 0) -> EnvBatch:
    return EnvBatch(
        recipe, ENVS * recipe.team_size, seed=0, owner="the check", tolerant=False, entropy_seed=entropy_seed
    )


def _digest(*arrays: Array) -> int:
    return hash(tuple(array.tobytes() for array in arrays))


def _step(envs: EnvBatch, actions: Array) -> int:
    step = envs.step(actions)
    return _digest(*step.inputs.values(), step.reward, step.terminated, step.truncated)


def _repeats(envs: EnvBatch, actions: list[Array], trace: list[int]) -> bool:
    """Stops at the first difference, after which the actions may no longer be legal."""
    return all(_step(envs, action) == digest for action, digest in zip(actions, trace, strict=True))


def _outside_bounds(env_spaces: Spaces, inputs: Columns) -> dict[str, str]:
    found = {}
    for name, part in env_spaces.parts.items():
        space = part.within(env_spaces.observation_space)
        if isinstance(space, spaces.Box | spaces.MultiBinary):
            with np.errstate(over="ignore"):
                low, high = (
                    np.asarray(getattr(space, end, bit)).astype(part.dtype)
                    for end, bit in (("low", 0), ("high", 1))
                )
            if (is_outside := (inputs[name] < low) | (inputs[name] > high)).any():
                found[name] = (
                    f"{name} gave {inputs[name][is_outside][0]}, which is outside its space, {space}."
                )
    return found
