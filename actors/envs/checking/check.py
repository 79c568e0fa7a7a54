"""Try an env with random actions, and say what would trouble a run."""

import os
import time
import traceback
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
from gymnasium import spaces

from covey.actors.envs import trial
from covey.actors.envs.batch import EnvRecipe
from covey.actors.envs.checking.learnable import Seen, ignored_actions, lasting_state
from covey.actors.envs.restore.saved import WAY_OUT
from covey.actors.spaces import Spaces
from covey.actors.spaces.observations import Part
from covey.common import references
from covey.common.digests import digest_of
from covey.common.errors import EnvError
from covey.common.seeding import Globals
from covey.common.state import Columns, encode, take


@dataclass
class Findings:
    """What `covey.check` found. What it did not get to measure is None."""

    steps_per_second: float | None = None
    episodes: int = 0
    """Of random play, as are the next three."""
    mean_return: float | None = None
    mean_length: float | None = None
    reward_range: tuple[float, float] | None = None
    is_reproducible: bool | None = None
    is_restorable: bool | None = None
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """What would stop a run."""


@dataclass(frozen=True)
class _Played:
    trace: list[str]
    stop: trial.Stop
    inexact_because: list[str]
    sets: list[str]
    sets_of_objects: list[str]
    caches: list[str]
    """The last three name what could explain a difference."""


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
    outside, seconds, stops, worker = dict[str, str](), 0.0, [], Globals(0)
    with worker.active():
        envs = trial.open_envs(recipe)
    with closing(envs):
        with worker.active():
            envs.start()
        trace, seen = [digest_of(envs.inputs.values())], Seen(envs)
        for share in (0.5, 1):
            with worker.active():
                started = time.perf_counter()
                for step in trial.random_play(envs, range(len(trace) - 1, int(share * trial.MAX_STEPS))):
                    seconds += time.perf_counter() - started
                    trace.append(trial.digest(step))
                    seen.add(step)
                    shown = take(envs.inputs, envs.is_present)
                    outside = _outside_bounds(recipe.spaces, shown) | outside
                    if seconds > share * trial.MAX_SECONDS:
                        break
                    started = time.perf_counter()
                state = envs.get_state()  # A checkpoint also looks at all that the envs hold.
            stops.append(trial.Stop(len(trace) - 1, encode({"envs": state, "globals": worker.get_state()})))
        steps = len(trace) - 1
        findings.steps_per_second, findings.episodes = steps * envs.count / seconds, len(envs.finished)
        findings.reward_range = (seen.lowest, seen.highest) if seen.steps else None
        if envs.finished:
            findings.mean_return, findings.mean_length = np.mean(envs.finished, axis=0).tolist()
        sets = [trial.unsteady_sets(envs, is_pinned) for is_pinned in (False, True)]
        caches = sorted({f"{name}()" for name, _ in trial.caches_of(envs)})
        first = _Played(trace, stops[0], envs.audit(), sets[0], sets[1], caches)
        is_enough = seen.is_enough
        with worker.active():
            findings.warnings += seen.symptoms()

    findings.warnings += [f"A run will not be exact. {reason}." for reason in first.inexact_because]
    if not recipe.source.instance:
        _try_again(recipe, first, findings)
    if findings.is_reproducible:
        findings.warnings += ignored_actions(recipe, trace[1:]) if is_enough else []
        findings.warnings += lasting_state(recipe, steps)
    unseeded = list(envs.entropy.places)
    if unseeded and findings.is_reproducible and trial.play(recipe, steps, entropy_seed=1).trace != trace:
        findings.is_reproducible = False
        findings.warnings.append(
            f"It draws from a generator without a seed, made at {' or '.join(unseeded)}. In a run covey "
            "seeds that, but elsewhere the same seed gives other results. "
            "Call super().reset(seed=seed), and draw from self.np_random."
        )
    findings.warnings += outside.values()
    if not findings.episodes:
        findings.warnings.append(f"No episode ended in {steps:,} steps. If none ever does, add a time limit.")


def _try_again(recipe: EnvRecipe, first: _Played, findings: Findings) -> None:
    """In another process, under another hash seed: the same steps, and the second half after a restore."""
    steps, is_pinned = len(first.trace) - 1, trial.are_strings_pinned()
    own_seed = int(os.environ.get("PYTHONHASHSEED", 0)) if is_pinned else 0
    try:
        for other in (1, *(trial.HASH_SEEDS if first.sets else ())):
            again = trial.play_elsewhere(own_seed ^ other, recipe, steps, first.stop, other)
            if again.trace != first.trace:
                break
        if again.trace != first.trace and is_pinned:
            again = trial.play_elsewhere(own_seed, recipe, steps, first.stop)
            if again.trace == first.trace:
                findings.warnings.append(
                    "Its steps depend on how strings hash, so an inline run from Python will not be exact. "
                    f"{trial.advice_on(first.sets, False)}."
                )
    except trial.TrialFailed as failure:
        findings.warnings.append(f"It was tried in this process only, since {failure}.")
        again = trial.play(recipe, steps, first.stop)
    else:
        # A class without a file reaches the other process as a copy, which is not what was saved here.
        if references.is_unsaved(recipe.source.reference):
            again = replace(trial.play(recipe, steps, first.stop), trace=again.trace)
    findings.is_reproducible = again.trace == first.trace and not first.inexact_because
    if again.trace != first.trace:
        findings.is_restorable = False
        sets = first.sets_of_objects if is_pinned else first.sets
        advice = f" {trial.advice_on(sets, is_pinned)}." if sets or not is_pinned else ""
        findings.warnings.append(
            "The same seed and actions gave other results. Call super().reset(seed=seed), and draw from "
            f"self.np_random. If it does that, it may read a file that changes, or the clock.{advice}"
        )
        return
    reasons = [reason for reason in again.unrestored if reason not in first.inexact_because]
    if not (reasons or first.inexact_because) and again.resumed != first.trace[first.stop.steps + 1 :]:
        reasons.append(
            f"A restored copy went another way. A resume empties the cache of {' and '.join(first.caches)}. "
            "Keep results that depend on the env's state or on random draws in a dict on the env"
            if first.caches
            else f"A restored copy went another way, through state that covey cannot see. {WAY_OUT}"
        )
    findings.is_restorable = not reasons and not first.inexact_because
    findings.warnings += [f"A resume will not be exact. {reason}." for reason in reasons]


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


def network_inputs(spaces: Spaces, critic_only: tuple[str, ...] = ()) -> list[str]:
    """A line for each observation part, on what a network is given."""
    raw = replace(spaces, encoding=replace(spaces.encoding, raw=True))
    lines = []
    for name, part in spaces.parts.items():
        line = f"{name}: float32 {part.encoded_shape}, {_treatment(part)}"
        if part.path and part.path[0] in critic_only:
            line = f"{name}: float32 {part.encoded_shape}, for the critic only"
        elif part.dtype.kind != "f":
            line += f"; with --raw-observations, int64 {raw.parts[name].encoded_shape}"
        lines.append(line)
    return lines


def _treatment(part: Part) -> str:
    if part.sizes is not None:
        return "one-hot"
    plain = "as it is" if part.scale == 1 else f"divided by {1 / part.scale:g}"
    return f"standardized (for your own network, {plain})" if part.continuous else plain
