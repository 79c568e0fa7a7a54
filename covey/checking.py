"""`covey check`, and `covey.check`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from covey.actors.envs.adapters.masks import described_origin
from covey.actors.envs.agents.roster import Roster, Seating
from covey.actors.envs.batch import EnvRecipe
from covey.actors.envs.checking.check import Findings, check_env, network_inputs
from covey.actors.envs.probe import Probe, probe
from covey.actors.envs.source import EnvLike, EnvSource
from covey.cluster.observers.display import number, print_fields
from covey.cluster.planning.envs.seating import require_several_agents, seating_of, with_mask_origin
from covey.cluster.planning.experiment import source_of
from covey.cluster.planning.merging import given_settings
from covey.cluster.planning.run_config import RunConfig
from covey.common.errors import ConfigError
from covey.learners.registry import BUILT_IN

ENV_SETTINGS = {
    "env_args",
    "wrappers",
    "action_mask",
    "action_mask_from",
    "train_agents",
    "autoreset",
    "single_instance",
}


def require_env_settings(settings: Mapping[str, Any], who: str) -> None:
    known = {*ENV_SETTINGS, "env_secrets"}
    if others := settings.keys() - known:
        raise ConfigError(f"{who} takes no '{min(others)}'. Its settings are {', '.join(sorted(known))}.")


def _probe_each_kind(source: EnvSource, run: RunConfig) -> dict[str, Probe]:
    """Unlike agents are tried one kind after another, under the names that their policies would have."""
    seating = replace(seating_of(run), groups_unlike=True)
    found = probe(source, action_mask=run.action_mask, seating=seating, finds_mask=True)
    if not (found.roster and (groups := found.roster.groups)):
        return {"": found}
    agents = {name: [found.roster.names[seat] for seat in seats] for name, seats in groups.items()}
    return {
        name: probe(source, action_mask=run.action_mask, seating=Seating(own)) for name, own in agents.items()
    }


def _about_agents(roster: Roster) -> dict[str, str | None]:
    kinds: dict[str, list[str]] = {}
    for seat, name in enumerate(roster.names):
        observed, actions = roster.spaces_of(seat)
        kinds.setdefault(f"observes {observed}, acts in {actions}", []).append(name)
    learners = ", ".join(roster.names[seat] for seat in roster.learners)
    return {
        "played": "in turns" if roster.is_turn_based else "in parallel",
        "agents": "\n".join(f"{', '.join(names)}: {spaces}" for spaces, names in kinds.items()),
        "learning": f"{learners}, one at a time" if roster.team_size < len(roster.learners) else learners,
        "opponent": roster.default_opponent,
    }


def _about_random_play(findings: Findings) -> dict[str, str]:
    about = {}
    if findings.mean_return is not None and findings.mean_length is not None:
        about["random play"] = (
            f"a mean return of {number(findings.mean_return)} and length of {findings.mean_length:,.1f}, "
            f"over {findings.episodes:,} episodes"
        )
    if findings.reward_range:
        about["rewards"] = "from {:g} to {:g}".format(*findings.reward_range)
    return about


def check(env: EnvLike, **settings: Any) -> Findings:
    """Try an env with random actions, and print what would trouble a run.

    Args:
        env: As for `train`.
        settings: Those of a run that make the env, such as `env_args` and `wrappers`.
    """
    require_env_settings(settings, "A check")
    given = given_settings(None, env, **settings)
    env = given.pop("env")
    run = RunConfig(**given)
    source, use_mask = source_of(env, run), run.action_mask
    kinds = _probe_each_kind(source, run)
    (first, found), *others = kinds.items()
    source, spaces, roster = found.source, found.spaces, found.roster
    if roster is None:
        require_several_agents(run, source.name)
    origin = with_mask_origin(run, roster).action_mask_from if roster else source.mask_from
    findings = check_env(EnvRecipe(source, spaces, use_mask=use_mask, roster=roster))
    for name, other in others:
        more = check_env(EnvRecipe(source, other.spaces, use_mask=use_mask, roster=other.roster))
        for lines, new in ((findings.warnings, more.warnings), (findings.errors, more.errors)):
            lines += [f"For {name}: {line}" for line in new if line not in lines]
    source.close()
    findings.errors += found.warnings
    findings.warnings += [
        f"Covey leaves the parameter '{name}' alone, since it has a default. Without one, it is filled in."
        for name in ("env_index", "evaluation")
        if name in source.parameters and name not in (*source.asks_for, *source.args)
    ]
    fitting, refusals = [], []
    for name, kind in BUILT_IN.items():
        try:
            kind().fit(spaces, 1)
            fitting.append(name)
        except ConfigError as refusal:
            refusals.append(str(refusal).partition(", and")[0])
    answers = {True: "yes", False: "no", None: None}
    speed = findings.steps_per_second
    print_fields(
        {
            "env": source.name,
            "wrappers": ", ".join(run.wrappers) or None,
            "autoreset": source.autoreset,
            "exists once": "yes, so its seeds and resumes were not tried" if source.instance else None,
            "is given": ", ".join(source.asks_for) or None,
            **(_about_agents(roster) if roster else {}),
            "policies": f"{', '.join(kinds)}; the rows below are of {first}" if others else None,
            "observations": spaces.observation_space,
            "images": ", ".join(
                f"{name} (channels, height, width: {part.encoded_shape})"
                for name, part in spaces.parts.items()
                if part.channel_axes is not None
            )
            or None,
            "network gets": "\n".join(network_inputs(spaces, found.critic_groups)),
            "frame stack": spaces.frame_stack if spaces.frame_stack > 1 else None,
            "actions": spaces.action_space,
            "action mask": f"yes, from {described_origin(origin)}" if spaces.masked else "no",
            **_about_random_play(findings),
            "seed reproduces": answers[findings.is_reproducible],
            "resumes exactly": answers[findings.is_restorable],
            "steps per second": speed and round(speed),
            "algorithms": ", ".join(fitting) + "".join(f" ({refusal})" for refusal in refusals),
        }
    )
    for label, lines in (("Warning", findings.warnings), ("Error", findings.errors)):
        for line in lines:
            print(f"{label}: {line}")
    if not findings.warnings and not findings.errors:
        print("No faults found.")
    return findings
