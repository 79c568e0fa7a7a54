"""`covey status` and `covey check`."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from covey import api
from covey.actors.envs.adapters.masks import described_origin
from covey.actors.envs.agents.roster import Roster, Seating, UnlikeAgents
from covey.actors.envs.batch import EnvRecipe
from covey.actors.envs.check import check_env, network_inputs
from covey.actors.envs.probe import Probe, probe
from covey.actors.envs.source import EnvSource
from covey.cli.flags import Parser
from covey.cli.training import ENV_HELP
from covey.cluster.observers.display import duration, number, short_count, table
from covey.cluster.planning.envs.seating import require_several_agents, seating_of, with_mask_origin
from covey.cluster.planning.experiment import source_of
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.rundir.reading import how_to_go_on, open_run, read_run_config
from covey.cluster.rundir.storage import open_storage
from covey.common import trust
from covey.common.errors import ConfigError
from covey.common.locations import split_query
from covey.learners.registry import BUILT_IN

_ENV_SETTINGS = {
    "env_args",
    "wrappers",
    "action_mask",
    "action_mask_from",
    "train_agents",
    "autoreset",
    "single_instance",
}


def _print_table(rows: Mapping[str, Any]) -> None:
    width = max(map(len, rows)) + 2
    for label, value in rows.items():
        if value is not None:
            text = f"{value:,}" if type(value) is int else str(value)
            print(f"{label:{width}}" + text.replace("\n", "\n" + " " * width))


def _score(status: Mapping[str, Any], kind: str) -> str | None:
    steps = status.get(f"{kind}_steps")
    when = "" if steps is None else f" at step {steps:,}"
    if f"{kind}_return" in status:
        return f"{status[f'{kind}_return']:,.2f}{when}"
    if f"{kind}_cut_return" in status:
        return f"none{when}: episodes were cut short, with {status[f'{kind}_cut_return']:,.2f} by then"
    return None if steps is None else f"not measured yet for the policy{when}"


def _short_score(status: Mapping[str, Any], kind: str) -> str:
    if f"{kind}_return" not in status:
        return "cut" if f"{kind}_cut_return" in status else ""
    is_old = kind == "eval" and status.get("eval_steps", status["steps"]) != status["steps"]
    return number(status[f"{kind}_return"]) + (f" at {short_count(status['eval_steps'])}" if is_old else "")


def _listing(statuses: Sequence[Mapping[str, Any]], folder: str) -> str:
    def row(status: Mapping[str, Any]) -> dict[str, str]:
        name = split_query(status["dir"])[0].removeprefix(split_query(folder)[0].rstrip("/") + "/")
        return {
            "run": name,
            "state": status["state"],
            "steps": f"{short_count(status['steps'])}/{short_count(status['budget'] or 0)}",
            "return": number(status["train_return"]) if "train_return" in status else "",
            "eval": _short_score(status, "eval"),
            "best": _short_score(status, "best"),
            "time": duration(status["wall_time"]) if "wall_time" in status else "",
        }

    rows = list(map(row, statuses))
    reasons = [
        f"{each['run']} {status['state']}: {textwrap.shorten(status['reason'], 200)}"
        for each, status in zip(rows, statuses, strict=True)
        if status["state"] == "failed"
    ]
    return "\n".join([table(rows, right=("steps", "return", "eval", "best", "time")), *reasons])


def run_status(arguments: Sequence[str]) -> int:
    parser = Parser("status", "Show where a run stands, whether it is live, finished or crashed.")
    parser.add_argument("run", metavar="RUN", help="the run's directory, or a folder whose runs to list")
    parser.add_argument("--json", action="store_true", help="print it as JSON")
    given = parser.read(arguments)
    status = api.status(given["run"])
    if "json" in given:
        print(json.dumps(status, indent=2))
        return 0
    if "runs" in status:
        print(_listing(status["runs"], open_storage(given["run"]).location))
        return 0
    is_live = status["state"] == "running"
    measured = ("train_return", *(["steps_per_second"] if is_live else []))
    _print_table(
        {
            "state": f"{status['state']} ({status['reason'] or 'pid ' + str(status.get('pid', 'unknown'))})",
            "run": f"{status['algorithm']} on {status['env']}",
            "device": status.get("device"),
            "steps": f"{status['steps']:,} of {status['budget']:,}",
            **{key.replace("_", " "): f"{status[key]:,.2f}" for key in measured if key in status},
            "eval return": _score(status, "eval"),
            "best return": _score(status, "best"),
            "time spent": duration(status["wall_time"]) if "wall_time" in status else None,
            **{
                key.replace("_", " "): status[key]
                for key in ("updates", "episodes", "recoveries", "env_errors")
            },
            **{
                key.replace("_", " "): status[key] or None
                for key in ("lost_transitions", "stale_transitions")
            },
            "exact": "yes" if status["exact"] else "no: " + "; ".join(status["inexact_because"]),
            "last resume": {True: "witnessed", False: "not witnessed", None: None}[status.get("witnessed")],
            "checkpoints": ", ".join(map(str, status["checkpoints"])) or "none yet",
            "set aside": ", ".join(status.get("set_aside", [])) or None,
            "weights_sha256": status["weights_sha256"],
            **{
                f"{w['role']} {w['index']}": f"pid {w['pid']} on {w['node']}"
                for w in status.get("workers", [])
            },
            "to continue": how_to_go_on(read_run_config(open_run(given["run"])), given["run"])
            if status["state"] in ("stopped", "failed")
            else None,
        }
    )
    return 0


def _probe_first_kind(source: EnvSource, run: RunConfig) -> tuple[Probe, list[str]]:
    """Where unlike agents would stop a run, those like the first are tried, with a warning."""
    try:
        return probe(source, action_mask=run.action_mask, seating=seating_of(run), finds_mask=True), []
    except UnlikeAgents as refusal:
        return probe(source, action_mask=run.action_mask, seating=Seating(refusal.alike)), [str(refusal)]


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


def run_check(arguments: Sequence[str]) -> int:
    parser = Parser("check", "Try an env with random actions. The exit status is 1 if it would stop a run.")
    parser.add_argument("env", metavar="ENV", help=ENV_HELP)
    parser.add_run_settings(_ENV_SETTINGS)
    given = parser.read(arguments)
    trust.remember(given)
    env = given.pop("env")
    run = RunConfig(**given)
    source, use_mask = source_of(env, run), run.action_mask
    found, unlike = _probe_first_kind(source, run)
    source, spaces, roster = found.source, found.spaces, found.roster
    if roster is None:
        require_several_agents(run, source.name)
    origin = with_mask_origin(run, roster).action_mask_from if roster else source.mask_from
    findings = check_env(EnvRecipe(source, spaces, use_mask=use_mask, roster=roster))
    source.close()
    findings.warnings += unlike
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
    _print_table(
        {
            "env": source.name,
            "wrappers": ", ".join(run.wrappers) or None,
            "autoreset": source.autoreset,
            "exists once": "yes, so its seeds and resumes were not tried" if source.instance else None,
            "is given": ", ".join(source.asks_for) or None,
            **(_about_agents(roster) if roster else {}),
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
    return 1 if findings.errors else 0
