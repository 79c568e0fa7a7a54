"""Reading the manual's code blocks, and following them as a user would, with small budgets."""

import re
import shlex
import textwrap
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import pytest

from covey import api, offline
from covey.cli import main, submitting
from covey.cli.flags import Parser
from covey.cluster.planning.training import plan
from covey.cluster.studies.trials import plan_sweep
from covey.common.settings import parse_count
from covey.common.settings.config_file import parse_config
from covey.learners.registry import algorithm_name, find_algorithm
from tests.helpers import ROOT

STEPS = 3_000
EPISODES = 10
EPOCHS = 2

_FENCED = re.compile(r"^ *(```+|~~~+)([^\n]*)\n(.*?)^ *\1", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str


def blocks_of(page):
    found = _FENCED.findall((ROOT / page).read_text())
    return [Block(language.strip(), textwrap.dedent(text)) for _, language, text in found]


def prose_of(page):
    return _FENCED.sub("", (ROOT / page).read_text())


def commands_of(block):
    """Each as the variables before it, and its words without the folder of its program."""
    for line in block.text.replace("\\\n", " ").splitlines():
        words, variables = shlex.split(line, comments=True), {}
        while words and re.match(r"[A-Z_]+=", words[0]):
            variables |= [words.pop(0).split("=", 1)]
        if words:
            yield variables, [words[0].removeprefix(".venv/bin/"), *words[1:]]


def keep_small(monkeypatch):
    """Commands and snippets alike come through these functions."""
    start, fit, record = api.start, offline.fit, offline.record

    def at_most(most, settings, name):
        return {name: min(most, parse_count(settings.get(name, most), f"{name} is a count"))}

    def small_start(*args, **settings):
        if not (settings.get("resume") and Path(settings["dir"]).exists()):
            settings |= at_most(STEPS, settings, "steps")
        else:
            saved = api.status(settings["dir"])
            if "steps" in settings:
                settings |= at_most(saved["steps"] + STEPS, settings, "steps")
            if "from_step" in settings:
                settings["from_step"] = saved["checkpoints"][0]
        settings.pop("processes", None)
        return start(*args, **settings | {"inline": True, "compile": False})

    def small_fit(algorithm, data, *args, **settings):
        if algorithm is None:  # The config of a fit that was small already.
            return fit(algorithm, data, *args, **settings)
        kind = find_algorithm(algorithm) if isinstance(algorithm, str) else type(algorithm)
        for name in ("epochs", "clone_epochs") if algorithm_name(kind) == "ppo" else ("epochs",):
            settings |= at_most(EPOCHS, settings, name)
        return fit(algorithm, data, *args, **settings)

    def small_record(*args, **settings):
        return record(*args, **settings | at_most(EPISODES, settings, "episodes"))

    def small_sweep(supervisor, earlier):
        """Only the first trial trains, and without Ray."""
        for trial in supervisor.plan.trials:
            if not supervisor.finished:
                api.train(**trial.settings, dir=Path(supervisor.location, trial.name), resume=True)
            supervisor.finished.add(trial.name)

    def without_ray(plan, *_):
        monkeypatch.setattr("covey.cluster.studies.tuning.Supervisor.run", small_sweep)
        return nullcontext(plan)

    monkeypatch.setattr("covey.cluster.studies.sweep._hosted", without_ray)
    monkeypatch.setattr(api, "start", small_start)
    monkeypatch.setattr(offline, "fit", small_fit)
    monkeypatch.setattr(offline, "record", small_record)


def run_command(words):
    assert words[0] == "covey", f"`{shlex.join(words)}` cannot be run. Give the reason in COMMANDS_NOT_RUN."
    try:
        status = main(words[1:])
    except SystemExit as exit_:  # After --help.
        status = exit_.code
    assert status == 0, shlex.join(words)


def run_snippet(block, names):
    """One that opens with a comment such as `# maze.py` is a file, for the blocks after it."""
    assert "://" not in block.text, (
        f"No test contacts a host. Give the reason in BLOCKS_NOT_RUN:\n{block.text}"
    )
    if file := re.match(r"# ([\w-]+\.(?:py|toml))\n", block.text):
        Path(file[1]).write_text(block.text)
    if block.language == "python":
        exec(block.text, names)
    else:
        assert block.language == "toml", (
            f"This cannot be run. Give the reason in BLOCKS_NOT_RUN:\n{block.text}"
        )
        settings = {"algorithm": "ppo", "env": "CartPole-v1"} | parse_config(block.text.encode(), "the page")
        (plan_sweep if settings.keys() & {"seeds", "vary"} else plan)(settings)


class _Parsed(BaseException):
    """No `Exception`, which `main` would report."""


def check_command(words):
    """All that can be known of a command without running it. It contacts nobody."""
    program, *arguments = words
    if program == "covey":
        _check_covey(arguments)
    elif program == "ray" and "--" in arguments:
        check_command(arguments[arguments.index("--") + 1 :])
    elif program == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
        assert {word for word in arguments if "=" not in word} <= set(targets), shlex.join(words)
    elif program == "python":
        script = (ROOT / arguments[0]).read_text()
        for flag in (word.partition("=")[0] for word in arguments if word.startswith("--")):
            assert f'"{flag}"' in script, f"{arguments[0]} has no {flag}"


def _check_covey(arguments):
    """A local run stands in for every URI, since `resume` reads a run's algorithm before its flags."""
    arguments = [re.sub(r"\w+://.*", "runs/a", word) for word in arguments]
    read = Parser.read

    def read_and_stop(*args, **keywords):
        read(*args, **keywords)
        raise _Parsed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(_Parsed):
        patch.setattr(Parser, "read", read_and_stop)
        main(arguments)
    if arguments[0] == "submit":
        _check_covey(arguments[arguments.index("--") + 1 :])
    elif arguments[0] in ("train", "sweep"):  # The values too, and the env.
        submitting._checked(arguments)
