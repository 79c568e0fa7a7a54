"""Reads covey's public surface through public names only, and says what one surface has lost of another.

`surface.txt` has as much of the release's surface as its user docs and examples show. It was written by
running this file with the code of that release, commit af51004:

    PYTHONPATH=RELEASE_CHECKOUT python tests/release/surface.py

A surface maps each name to a rule and some words. The rule says what later versions owe:

    has        each of the words; more may be added
    at-most    no other words, as for the methods that a subclass must define
    takes      these parameters, written as in Python, with `=` after an optional one
"""

import argparse
import contextlib
import dataclasses
import functools
import inspect
import io
import re
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import gymnasium as gym

import covey
from covey import extend, serve
from covey.cli import main

SNAPSHOT = Path(__file__).with_name("surface.txt")
ALGORITHMS = ("dqn", "ppo", "sac")
MADE_BY_COVEY = {"covey.Result", "covey.Run", "covey.TrainedPolicy"}
"""Users get these from functions, so their constructors are free to change."""
SPECIAL_METHODS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
BY_CHANCE = re.compile(
    r".*\.values|.*(Critic|Policy) returns|.*Table generator|.*(Table|Buffer) size|.*Push priorities"
    r"|.*Moments mean|.*Architecture (network|normalize_rewards|spaces)|.*Critic\.reward_scale"
    r"|.*Recurrent\w+ covey.extend.(ActorCritic|QPolicy)"
)
"""The pages have these words, but for something else."""


def losses(released, today):
    """A sentence for each way in which code that works with `released` could fail with `today`."""
    found = []
    for name, (rule, before) in released.items():
        if name not in today or today[name][0] != rule:
            found.append(f"{name} is gone")
        else:
            found += [f"{name}: {loss}" for loss in _RULES[rule](before, today[name][1])]
    return found


def _missing(before, now):
    return [f"{word} is gone" for word in before if word not in now]


def _moved(before, now):
    return [
        f"{word} moved from position {place + 1} to {now.index(word) + 1}"
        for place, word in enumerate(before)
        if word in now and now.index(word) != place
    ]


def _added(before, now):
    return [f"{word} is newly required" for word in now if word not in before]


class _Parameters(NamedTuple):
    names: list[str]
    by_position: list[str]
    by_keyword: list[str]
    required: list[str]

    @classmethod
    def of(cls, words):
        slash = words.index("/") if "/" in words else 0
        star = next((place for place, word in enumerate(words) if word.startswith("*")), len(words))

        def named(part):
            return [word.rstrip("=") for word in part if word != "/" and not word.startswith("*")]

        # No caller sees the name after a star.
        starred = [re.sub(r"^\*\w+", "*args", re.sub(r"^\*\*\w+", "**kwargs", word)) for word in words]
        rest = [word for word in starred if word in ("*args", "**kwargs")]
        return cls(
            named(words) + rest,
            named(words[:star]) + [word for word in rest if word == "*args"],
            named(words[slash:]),
            [name for name in named(words) if name in words],
        )


def _broken_calls(before, now):
    before, now = _Parameters.of(before), _Parameters.of(now)
    found = _missing(before.names, now.names) + _moved(before.by_position, now.by_position)
    for way, old, new in (
        ("position", before.by_position, now.by_position),
        ("keyword", before.by_keyword, now.by_keyword),
    ):
        found += [f"{name} cannot be given by {way}" for name in old if name in now.names and name not in new]
    return found + _added(before.required, now.required)


_RULES = {
    "has": _missing,
    "at-most": _added,
    "takes": _broken_calls,
}


def parameters_of(function, drop_self=False):
    signature = inspect.signature(function)
    bare = [
        one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else None)
        for one in list(signature.parameters.values())[drop_self:]
    ]
    text = str(inspect.Signature(bare))[1:-1].replace("=None", "=")
    return text.split(", ") if text else []


def class_surface(name, kind, instance=None, constructor=True, package="covey"):
    """What `package` gives the class, and not what it inherits from torch, pydantic or Python."""

    def is_ours(base):
        return base.__module__.partition(".")[0] == package

    def owner(member):
        return next((base for base in kind.__mro__ if member in vars(base)), kind)

    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind) if not field.name.startswith("_")]
    else:
        fields = list(getattr(kind, "_fields", ()))
    found, attributes, methods = {}, {*fields, *getattr(kind, "model_fields", ())}, []
    for member in dir(kind if instance is None else instance):
        is_public = member in SPECIAL_METHODS or not member.startswith(("_", "model_"))
        if not is_public or member in fields or not is_ours(owner(member)):
            continue
        declared = inspect.getattr_static(kind, member, None)
        if inspect.isfunction(declared) or isinstance(declared, classmethod | staticmethod):
            methods.append(member)
            words = parameters_of(getattr(kind, member), drop_self=inspect.isfunction(declared))
            found[f"{name}.{member}"] = ("takes", words)
        else:
            attributes.add(member)

    # All of a protocol's methods are its implementers' duty, abstract or not.
    is_protocol = getattr(kind, "_is_protocol", False)
    if constructor:
        duties = methods if is_protocol else getattr(kind, "__abstractmethods__", ())
        found[f"{name} abstract methods"] = ("at-most", sorted(duties))
    if constructor and not is_protocol and not issubclass(kind, BaseException):
        if hasattr(kind, "model_fields"):
            required = [setting for setting, field in kind.model_fields.items() if field.is_required()]
            found[f"{name} required settings"] = ("at-most", required)
        else:
            found[f"{name}()"] = ("takes", parameters_of(kind))
    if attributes:
        found[f"{name} attributes"] = ("has", sorted(attributes))
    return found


def _samples(scratch):
    """An instance of each class that sets attributes on itself, and of the types that only calls give."""
    settings = {"steps": 64, "rollout_steps": 32, "envs_per_actor": 1, "epochs": 1, "minibatch_size": 32}
    with covey.start("ppo", "CartPole-v1", **_quiet(scratch), preset="off", eval_every=0, **settings) as run:
        list(run)
    spaces = extend.Spaces(gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2))
    architecture = extend.Architecture(spaces)
    table, inferer = extend.Table(4), serve.Inferer(run.result.policy, stochastic=True)
    table.add({"reward": [1.0]})
    summary = next(iter(run.result.summary.values()))
    instances = [
        *(run, run.result, run.result.policy, covey.Interrupter(), spaces, table, extend.RolloutBuffer(4)),
        *(extend.ActorCritic(architecture), extend.QPolicy(architecture)),
        extend.Updater(extend.ActorCritic(architecture), covey.PPO()),
        *(inferer, serve.Wrapper(inferer), serve.NoiseInjector(inferer, "epsilon"), serve.ConstantNoise(1)),
    ]
    returned = {
        "Table.sample()": table.sample(1),
        "n_step_returns()": extend.n_step_returns([1.0], [True], [False], 0.5, 1),
        "Result.summary[tag]": summary,
        "Result.summary[tag].last": summary.last,
        "Inferer.inputs[name]": inferer.inputs["epsilon"],
    }
    return {type(one): one for one in instances}, returned


def _quiet(scratch):
    return {"dir": tempfile.mkdtemp(dir=scratch), "inline": True, "progress": False, "tensorboard": False}


def _python_surface(scratch):
    instances, returned = _samples(scratch)
    modules = (covey, extend, serve)
    public = {f"{one.__name__}.{name}": getattr(one, name) for one in modules for name in one.__all__}
    found = {f"{module.__name__}.__all__": ("has", sorted(module.__all__)) for module in modules}
    for name, thing in public.items():
        if not inspect.isclass(thing):
            is_function = callable(thing) and not hasattr(thing, "__origin__")  # Not a type alias.
            found |= {name: ("takes", parameters_of(thing))} if is_function else {}
            continue
        found |= class_surface(name, thing, instances.get(thing), constructor=name not in MADE_BY_COVEY)
        bases = [other for other, base in public.items() if any(base is one for one in thing.__mro__[1:])]
        bases += [base.__name__ for base in thing.__mro__[1:-1] if base.__module__ == "builtins"]
        if bases:
            found[f"{name} bases"] = ("has", bases)
    for name, value in returned.items():
        found |= class_surface(name, type(value), value, constructor=False)
    return found


def _parser_of(words):
    """The parser whose help `covey WORDS --help` prints, or None if the command is refused."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        main([*words, "--help"])
    return print_help.call_args.args[0] if print_help.called else None


def command_surface(name, parser):
    """A flag is written `--bare`, `--one=_` or `--many=*`, and again with each of its choices."""
    positionals, flags, required = [], [], []
    for action in parser._actions:
        label = str(action.metavar or action.dest)
        if not action.option_strings:
            forms = {"?": [f"{label}="], "*": [f"*{label}"], "+": [label, f"*{label}"]}
            positionals += forms.get(action.nargs, [label])
        values = {0: [""], "*": ["=*"], "+": ["=+"]}.get(action.nargs, ["=_"])
        choices = action.choices or (label.split("|") if "|" in label else ())
        values += [f"={choice}" for choice in choices if not str(choice).isupper()]  # STEP is no choice.
        flags += [flag + value for flag in action.option_strings for value in values]
        required += action.option_strings if action.required else []
    return {
        f"{name} positionals": ("takes", positionals),
        f"{name} flags": ("has", sorted(flags)),
        f"{name} required flags": ("at-most", required),
    }


def _command_line_surface():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["--help"])
    commands = re.findall(r"^  (\w+) ", printed.getvalue(), re.MULTILINE)
    with contextlib.redirect_stdout(io.StringIO()):
        own_flags = [flag for flag in ("-h", "--help", "--version") if main([flag]) == 0]
    calls = {f"covey {command}": [command] for command in commands}
    for algorithm in ALGORITHMS:
        calls[f"covey train {algorithm}"] = ["train", algorithm]
        calls[f"covey fit {algorithm}"] = ["fit", algorithm]
    found = {"covey commands": ("has", commands), "covey flags": ("has", own_flags)}
    for name, words in calls.items():
        if parser := _parser_of(words):
            found |= command_surface(name, parser)
    return found


def _known_keywords(call, names):
    """The names that `call` refuses in other words than it refuses an unknown name."""

    def refusal(name):
        try:
            call(**{name: object(), "seed": -1})  # The seed is refused in any case, so nothing is started.
        except covey.ConfigError as error:
            return str(error)
        raise AssertionError("A seed of -1 was taken.")

    unknown = refusal("zzqqzz")
    assert "zzqqzz" in unknown, f"An unknown keyword is not named in: {unknown}"
    return [name for name in sorted(names) if not refusal(name).startswith(unknown.replace("zzqqzz", name))]


def current(released=None):
    """No public call lists the settings, so the flags' names are tried as keywords, and those `released`."""
    with tempfile.TemporaryDirectory() as scratch:
        found = _python_surface(scratch) | _command_line_surface()
        for algorithm in ALGORITHMS:
            calls = {
                "train": functools.partial(covey.train, algorithm, "CartPole-v1", **_quiet(scratch)),
                "fit": functools.partial(covey.fit, algorithm, "absent.parquet", dir=f"{scratch}/fit"),
            }
            for command, call in calls.items():
                _, flags = found.get(f"covey {command} {algorithm} flags", ("has", []))
                names = {flag[2:].partition("=")[0].replace("-", "_") for flag in flags if flag[1] == "-"}
                names -= {"config", "env", "resume"}  # These are parameters, and no settings.
                entry = f"covey.{command}({algorithm}) keywords"
                names.update(released[entry][1] if released else ())
                found[entry] = ("has", _known_keywords(call, names))
    return found


def to_text(surface):
    wrapper = textwrap.TextWrapper(110, subsequent_indent="    ", break_on_hyphens=False)
    lines = (" ".join([f"{name}:", rule, *words]) for name, (rule, words) in sorted(surface.items()))
    return "".join(wrapper.fill(line) + "\n" for line in lines)


def from_text(text):
    entries = (line.split(": ") for line in text.replace("\n    ", " ").splitlines())
    return {name: (rest.split()[0], rest.split()[1:]) for name, rest in entries}


def code_of_pages(root):
    """The code spans and blocks of each page for users, and each example."""
    pages = [page for page in (root / "README.md", *root.glob("docs/*.md")) if page.stem != "architecture"]
    code = [" ".join(re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL)) for page in pages]
    return [*code, *(example.read_text() for example in root.glob("examples/*.py"))]


def as_shown(surface, pages):
    """What the pages show of it. A member of a class in `extend` or `serve` has to stand beside that."""

    def shows(texts, word):
        return any(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text) for text in texts)

    def is_flag_shown(word):  # The page of settings lists them by name.
        flag = word.partition("=")[0]
        return shows(pages, flag) or shows(pages, f"`{flag[2:].removeprefix('no-').replace('-', '_')}`")

    found = {}
    for name, (rule, words) in surface.items():
        path = name.partition(" ")[0].removesuffix("()").split(".")
        near = pages
        if BY_CHANCE.fullmatch(name) or _is_inherited(name, surface):
            continue
        words = [word for word in words if not BY_CHANCE.fullmatch(f"{'.'.join(path)} {word}")]
        if len(path) > 2 and path[1] in ("extend", "serve") and path[2] != "__all__":
            near = [page for page in pages if shows([page], path[2])]
        if name.startswith("covey "):
            words = list(filter(is_flag_shown, words)) if rule == "has" and "flags" in name else words
        elif rule == "takes":
            is_constructor, is_method = name.endswith("()"), len(path) > 2 + (path[1] in ("extend", "serve"))
            call = rf"(?<!class )\b{path[-1]}\(" if is_constructor else rf"\b{path[-1]}\b"
            call = rf"(\.|def |`){path[-1]}[(`]" if is_method else call
            near = [page for page in near if re.search(call, page) or path[-1].startswith("__")]
            words = _shown_parameters(words, functools.partial(shows, near))
        elif rule == "has":
            words = [word for word in words if shows(near, word.rpartition(".")[2])]
        if near and (words or rule != "has"):
            found[name] = (rule, words)
    return found


def _is_inherited(name, surface):
    owner, _, method = name.rpartition(".")
    _, bases = surface.get(f"{owner} bases", ("has", []))
    return any(surface.get(f"{base}.{method}") == surface[name] for base in bases)


def _shown_parameters(words, is_shown):
    """Less the optional ones that no page names. Positional ones only go from the end."""
    star = next((place for place, word in enumerate(words) if word.startswith("*")), len(words))
    unshown = [word.endswith("=") and not is_shown(word[:-1]) for word in words]
    return [
        word
        for place, word in enumerate(words)
        if not (unshown[place] and (place > star or all(unshown[place:star])))
    ]


if __name__ == "__main__":
    with SNAPSHOT.open("x") as file:  # A release's snapshot is written once.
        file.write(to_text(as_shown(current(), code_of_pages(Path(covey.__file__).parent.parent))))
