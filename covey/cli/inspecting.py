"""`covey status` and `covey check`."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from covey import api
from covey.checking import ENV_SETTINGS, check
from covey.cli.flags import Parser
from covey.cli.training import ENV_HELP
from covey.cluster.observers.display import duration, number, print_fields, short_count, table
from covey.cluster.rundir.reading import how_to_go_on, open_run, read_run_config
from covey.cluster.rundir.storage import open_storage
from covey.common.locations import split_query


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
    print_fields(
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
            "policy": f"of step {kept:,}" if (kept := status.get("policy_steps")) is not None else None,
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


def run_check(arguments: Sequence[str]) -> int:
    parser = Parser("check", "Try an env with random actions. The exit status is 1 if it would stop a run.")
    parser.add_argument("env", metavar="ENV", help=ENV_HELP)
    parser.add_run_settings(ENV_SETTINGS)
    return 1 if check(**parser.read(arguments)).errors else 0
