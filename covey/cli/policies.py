"""`covey eval`, `covey record` and `covey export`: what is done with a trained policy."""

import argparse
import json
import math
import os
from collections.abc import Sequence
from typing import Any

from covey import api
from covey.actors.scripted import Scripted
from covey.checking import ENV_SETTINGS
from covey.cli.flags import Parser
from covey.common import references
from covey.common.errors import ConfigError
from covey.common.locations import without_password
from covey.exporting import export
from covey.importing import import_model
from covey.seats import Entrant


def _parser(command: str, description: str, also: str = "") -> Parser:
    parser = Parser(command, description)
    parser.add_argument("run", metavar="RUN", help=f"a run's directory, or a policy file{also}")
    parser.add_argument(
        "--checkpoint", metavar="final|last|best|STEP", help="default: final, which the run hands over"
    )
    parser.add_argument(
        "--policy", dest="policy_name", metavar="NAME", help="one of a run's several policies"
    )
    parser.add_code("network", "algorithm", "memory")
    return parser


def _playing_parser(command: str, description: str, episodes: int, max_steps: str) -> Parser:
    parser = _parser(command, description, "; or your own policy as file.py:name, or random")
    parser.add_argument("--episodes", metavar="N", help=f"default: {episodes}")
    parser.add_argument("--seed", metavar="N", help="default: 0")
    parser.add_argument(
        "--max-steps", metavar="N", help=f"the step at which an episode is cut short; default: {max_steps}"
    )
    parser.add_argument("--env", help="default: the run's")
    parser.add_argument(
        "--opponent",
        action="append",
        metavar="random|self|[AGENT=]POLICY",
        help="in a PettingZoo env, who plays the other agents: self, or what RUN can be; each game draws one "
        "of several; default: as in the run's evaluations",
    )
    parser.add_argument("--agents", nargs="+", metavar="NAME", help="those that your own policy plays")
    parser.add_run_settings({"env_args", "wrappers", "autoreset"}, "the env; default: as in the run")
    return parser


def _pop_policies(given: dict[str, Any]) -> dict[str, Any]:
    loading = {
        key: given.pop(key)
        for key in ("checkpoint", "policy_name", "network", "algorithm", "memory")
        if key in given
    }
    policies = {}
    for place, name in enumerate([given.pop("run"), *given.pop("others", ())], 1):
        shown = without_password(name)
        is_own = api.names_own_policy(name)
        policies[f"{shown} ({place})" if shown in policies else shown] = (
            api.as_playable(name, False) if is_own else api.load_policy(name, **loading)
        )
    if loading and all(isinstance(one, Scripted) for one in policies.values()):
        raise ConfigError(
            f"--{min(loading).removesuffix('_name')} has no effect on your own policy. Leave it out."
        )
    return policies


def _print_tournament(policies: dict[str, Any], given: dict[str, Any], as_json: bool) -> None:
    from covey.tournaments import tournament

    played = tournament(policies, **given)
    outcomes = {
        name: {other: one._asdict() for other, one in own.items()} for name, own in played.outcomes.items()
    }
    print(json.dumps({"ratings": played.ratings, "outcomes": outcomes}) if as_json else played)


def _tell_of_capped(count: int) -> None:
    if count:
        print(f"{count} of them did not end, and were cut short. --max-steps sets the limit.")


def run_eval(arguments: Sequence[str]) -> int:
    description = "Play episodes with a run's policy, by default as the run's own evaluations did."
    parser = _playing_parser("eval", description, 20, "only if it seems endless")
    parser.add_argument(
        "others", nargs="*", metavar="OTHER", help="with more, all play one another and are rated"
    )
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
    as_json, policies = given.pop("json", False), _pop_policies(given)
    if "eval_env_args" in given:
        given["env_args"] = given.get("env_args", {}) | given.pop("eval_env_args")
    if given.keys() & {"video", "render"}:
        # Pygame would look for a sound card, and complain at length on a server.
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if len(policies) > 1:
        _print_tournament(policies, given, as_json)
        return 0
    (policy,) = policies.values()
    result = api.evaluate(policy, **given)
    if as_json:
        keys = ("mean_return", "std_return", "mean_length", "episodes", "capped", "returns", "lengths")
        metrics = {  # JSON has no NaN or infinity.
            tag: value if isinstance(value, str) or math.isfinite(value) else None
            for tag, value in result.metrics.items()
        }
        outcomes = {seat: own._asdict() for seat, own in result.outcomes.items()}
        more: dict[str, Any] = {"metrics": metrics, **({"outcomes": outcomes} if outcomes else {})}
        more |= {"policy_returns": result.policy_returns} if result.policy_returns else {}
        if result.capped:
            more |= {"mean_return": None, "std_return": None, "cut_return": result.mean_return}
        print(json.dumps({key: getattr(result, key) for key in keys} | more))
        return 0
    described = Entrant.of(policy).described
    is_sampled = given.get("stochastic", described.eval_stochastic)
    what = "No score. Return up to the cut" if result.capped else "Mean return"
    print(
        f"{what} {result.mean_return:,.2f} (std {result.std_return:,.2f}) and mean length "
        f"{result.mean_length:,.1f} over {result.episodes} {'sampled ' if is_sampled else ''}episodes."
    )
    for name, earned in result.policy_returns.items():
        print(f"{name}: {earned:,.2f}")
    usual = "the run's others" if Entrant.of(policy).rest else described.eval_opponent or "random"
    named = references.opponents_in(given.get("opponent") or usual)
    opponent = ", ".join(map(without_password, named))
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
    (policy,) = _pop_policies(given).values()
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


def run_import(arguments: Sequence[str]) -> int:
    parser = Parser("import", "Make a run from a PPO, DQN or SAC model of Stable-Baselines3.")
    parser.add_argument("model", metavar="MODEL.zip", help="the file that model.save wrote")
    parser.add_argument("--env", required=True, help="the one that it was trained on")
    parser.add_argument("--vec-normalize", metavar="FILE", help="its VecNormalize's pickle; it needs --trust")
    parser.add_run_settings({"dir", *ENV_SETTINGS})
    result = import_model(**parser.read(arguments))
    print(f"Wrote {result.dir}. Score it with `covey eval`, or train on from it with --init-from.")
    return 0
