"""`covey eval`, `covey record` and `covey export`: what is done with a trained policy."""

import argparse
import json
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from covey import api
from covey.cli.flags import Parser
from covey.common.locations import without_password
from covey.exporting import export

if TYPE_CHECKING:
    from covey.learners.trained import TrainedPolicy


def _parser(command: str, description: str) -> Parser:
    parser = Parser(command, description)
    parser.add_argument("run", metavar="RUN", help="a run's directory, or a policy file")
    parser.add_argument("--checkpoint", metavar="last|best|STEP", help="default: last")
    parser.add_code("network", "algorithm", "memory")
    return parser


def _playing_parser(command: str, description: str, episodes: int, max_steps: str) -> Parser:
    parser = _parser(command, description)
    parser.add_argument("--episodes", metavar="N", help=f"default: {episodes}")
    parser.add_argument("--seed", metavar="N", help="default: 0")
    parser.add_argument(
        "--max-steps", metavar="N", help=f"the step at which an episode is cut short; default: {max_steps}"
    )
    parser.add_argument("--env", help="default: the run's")
    parser.add_argument(
        "--opponent",
        metavar="random|self|RUN",
        help="in a PettingZoo env, who plays the other agents; default: as in the run's evaluations",
    )
    parser.add_run_settings({"env_args", "wrappers", "autoreset"}, "the env; default: as in the run")
    return parser


def _pop_policy(given: dict[str, Any]) -> "TrainedPolicy":
    loading = {
        key: given.pop(key) for key in ("checkpoint", "network", "algorithm", "memory") if key in given
    }
    return api.load_policy(given.pop("run"), **loading)


def _tell_of_capped(count: int) -> None:
    if count:
        print(f"{count} of them did not end, and were cut short. --max-steps sets the limit.")


def run_eval(arguments: Sequence[str]) -> int:
    description = "Play episodes with a run's policy, by default as the run's own evaluations did."
    parser = _playing_parser("eval", description, 20, "only if it seems endless")
    parser.add_run_settings({"eval_env_args", "info_metrics"}, "the evaluation; default: as in the run")
    parser.add_argument(
        "--stochastic",
        action=argparse.BooleanOptionalAction,
        help="sample the actions, in place of taking the best; DQN acts at random 5%% of the time; default: "
        "if the policy is better so",
    )
    parser.add_argument("--envs", metavar="N", help="the most envs that are open at once")
    parser.add_argument("--render", action="store_true", help="show the episodes, one after another")
    parser.add_argument("--video", metavar="FILE", help="also film the first episode, as .gif or .mp4")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    given = parser.read(arguments)
    as_json, policy = given.pop("json", False), _pop_policy(given)
    if "eval_env_args" in given:
        given["env_args"] = given.get("env_args", {}) | given.pop("eval_env_args")
    if given.keys() & {"video", "render"}:
        # Pygame would look for a sound card, and complain at length on a server.
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    result = api.evaluate(policy, **given)
    if as_json:
        keys = ("mean_return", "std_return", "mean_length", "episodes", "capped", "returns", "lengths")
        metrics = {  # JSON has no NaN or infinity.
            tag: value if isinstance(value, str) or math.isfinite(value) else None
            for tag, value in result.metrics.items()
        }
        outcomes = {seat: own._asdict() for seat, own in result.outcomes.items()}
        more: dict[str, Any] = {"metrics": metrics, **({"outcomes": outcomes} if outcomes else {})}
        if result.capped:
            more |= {"mean_return": None, "std_return": None, "cut_return": result.mean_return}
        print(json.dumps({key: getattr(result, key) for key in keys} | more))
        return 0
    described = policy._file.description
    is_sampled = given.get("stochastic", described.eval_stochastic)
    what = "No score. Return up to the cut" if result.capped else "Mean return"
    print(
        f"{what} {result.mean_return:,.2f} (std {result.std_return:,.2f}) and mean length "
        f"{result.mean_length:,.1f} over {result.episodes} {'sampled ' if is_sampled else ''}episodes."
    )
    opponent = without_password(given.get("opponent") or described.eval_opponent or "random")
    for seat, (wins, draws, losses) in result.outcomes.items():
        print(f"As {seat}, against {opponent}: {wins} won, {draws} drawn, {losses} lost.")
    for tag, value in result.metrics.items():
        print(f"{tag.removeprefix('eval/')}: {value if isinstance(value, str) else format(value, '.4g')}")
    for key in given.get("info_metrics", described.info_metrics):
        if f"eval/{key}" not in result.metrics:
            print(f"{key}: not in the last info of any episode")
    _tell_of_capped(result.capped)
    return 0


def run_record(arguments: Sequence[str]) -> int:
    from covey.offline import record  # It loads pyarrow, which the other commands do without.

    description = "Play episodes with a run's policy, and write them to a new Parquet file."
    parser = _playing_parser("record", description, 100, "30000")
    parser.add_argument("path", metavar="FILE.parquet", help="a path, or a pyarrow filesystem URI")
    parser.add_argument("--epsilon", help="for DQN, the chance of a random action; default: 0.1")
    parser.add_argument("--greedy", action="store_true", help="always take the best action")
    given = parser.read(arguments)
    policy = _pop_policy(given)
    played = record(policy, **given)
    print(
        f"Wrote {played.episodes:,} episodes and {sum(played.lengths):,} steps, with a mean return of "
        f"{played.mean_return:,.2f}, to {without_password(given['path'])}"
    )
    _tell_of_capped(played.capped)
    return 0


def run_export(arguments: Sequence[str]) -> int:
    parser = _parser("export", "Write a run's policy as one file, for use without the run.")
    parser.add_argument("path", metavar="FILE", help="the file to write: NAME.onnx or NAME.safetensors")
    parser.add_argument(
        "--stochastic",
        action=argparse.BooleanOptionalAction,
        help="add the ONNX input epsilon, of standard normal noise, by which the policy samples; default: if "
        "it is better so",
    )
    given = parser.read(arguments)
    export(given.pop("run"), **given)
    print(f"Wrote {given['path']}.")
    return 0
