"""Prints settings.md from the settings' declarations. `make docs` runs it."""

import typing

from covey import DQN, PPO, SAC
from covey.cli.flags import show
from covey.cluster.planning.run_config import RunConfig
from covey.learners.algorithm import Algorithm

INTRODUCTION = """# Settings

<!-- Written by `make docs`. Edit the declarations, not this file. -->

A setting has one name as flag (`--rollout-steps`), TOML key and keyword. Flags and keywords win over the
`--config` file, that over the env's [preset](results.md#presets), and that over the defaults below.
A switch is turned off as in `--no-double`. A setting that cannot apply is an error. A config file is
TOML in UTF-8, so text needs quotes.

```toml
algorithm = "dqn"
env = "CartPole-v1"
steps = 200_000  # or 2e5, or "200k"
hidden = [256, 256]

[env_args]
max_episode_steps = 200
```

Besides the ranges below, a round may have 10,000,000 steps and 1,048,576 envs and hand the learner 4 GiB, and
the hidden layers may have 100,000,000 weights."""
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def limit(value: float) -> str:
    return "2⁶³" if value == 2**63 else f"{value:g}"


def allowed(field: typing.Any) -> str:
    if typing.get_origin(field.annotation) is typing.Literal:
        return ", ".join(typing.get_args(field.annotation))
    optional = [
        rule for kind in typing.get_args(field.annotation)[:1] for rule in getattr(kind, "__metadata__", ())
    ]
    rules = [*field.metadata, *(inner for rule in optional for inner in getattr(rule, "metadata", ()))]
    return ", ".join(
        f"{sign} {limit(getattr(rule, key))}"
        for rule in rules
        for key, sign in BOUNDS.items()
        if hasattr(rule, key)
    )


def default(name: str, kinds: list[typing.Any]) -> str:
    values = {
        kind.__name__: kind.run_defaults.get(name, (RunConfig.model_fields | kind.model_fields)[name].default)
        for kind in kinds
    }
    shown = {kind: "" if value in (None, {}, ()) else show(value) for kind, value in values.items()}
    if len(set(shown.values())) == 1:
        return shown.popitem()[1]
    return "; ".join(f"{kind} {value}" for kind, value in shown.items())


def section(title: str, fields: dict[str, typing.Any], kinds: list[typing.Any]) -> str:
    rows = [
        f"| `{name}` | {default(name, kinds)} | {allowed(field)} | {' '.join(field.description.split())} |"
        for name, field in fields.items()
    ]
    return "\n".join([f"## {title}", "", "| Name | Default | Allowed | Meaning |", "| --- " * 4 + "|", *rows])


def page() -> str:
    sections = [
        section("The run", RunConfig.model_fields, [DQN, PPO, SAC]),
        section("Every algorithm", Algorithm.model_fields, [DQN, PPO, SAC]),
    ]
    for kind in (DQN, PPO, SAC):
        own = {name: field for name, field in kind.model_fields.items() if name not in Algorithm.model_fields}
        sections.append(section(kind.__name__, own, [kind]))
    return "\n\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    print(page())
