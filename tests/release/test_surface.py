"""Whatever the release's docs show is still there. Additions pass."""

import abc
import argparse
import dataclasses
import re
from typing import NamedTuple, Protocol

import pytest

import covey
from tests.helpers import ROOT
from tests.release import surface
from tests.release.surface import class_surface, command_surface, losses, parameters_of

GIVEN_UP = ("numerics_version",)


def test_the_changelog_has_a_step_for_each_name_that_was_given_up():
    steps = (ROOT / "CHANGELOG.md").read_text().partition("### What you must do")[2]
    assert [name for name in GIVEN_UP if name not in steps] == []


def test_each_public_name_is_on_a_page():
    shown = set(re.findall(r"\w+", " ".join(surface.code_of_pages(ROOT))))
    assert {*covey.__all__, *covey.extend.__all__, *covey.serve.__all__} - shown == set()


def test_nothing_that_the_release_made_public_is_lost():
    released = surface.from_text(surface.SNAPSHOT.read_text())
    lost = losses(released, surface.current(released))
    lost = [loss for loss in lost if not any(name in loss.replace("-", "_") for name in GIVEN_UP)]
    assert not lost, "Code written for the release would break:\n" + "\n".join(lost)


def test_the_snapshot_is_read_whole():
    text = surface.SNAPSHOT.read_text()
    released = surface.from_text(text)
    assert surface.to_text(released) == text
    assert released["covey.resume"] == ("takes", ["dir", "**settings"])
    assert "--wait-for-resources=_" in released["covey train ppo flags"][1]


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (lambda a, b=1, *, c=1, **rest: 0, []),
        (lambda a=1, b=2, c=1, d=1, *more, e=1, **others: 0, []),
        (
            lambda b, a=1, *, c=1, **rest: 0,
            ["a moved from position 1 to 2", "b moved", "b is newly required"],
        ),
        (lambda a, new=1, b=1, *, c=1, **rest: 0, ["b moved from position 2 to 3"]),
        (lambda a, renamed=1, *, c=1, **rest: 0, ["b is gone"]),
        (lambda a, *, b=1, c=1, **rest: 0, ["b cannot be given by position"]),
        (lambda a, /, b=1, *, c=1, **rest: 0, ["a cannot be given by keyword"]),
        (lambda a, b=1, *, c, **rest: 0, ["c is newly required"]),
        (lambda a, b=1, *, c=1, new, **rest: 0, ["new is newly required"]),
        (lambda a, b=1, *, c=1: 0, ["**kwargs is gone"]),
    ],
)
def test_a_change_of_parameters_is_named_if_it_breaks_a_call(now, expected):
    before = {"f": ("takes", parameters_of(lambda a, b=1, *, c=1, **rest: 0))}
    lost = losses(before, {"f": ("takes", parameters_of(now))})
    assert len(lost) == len(expected), lost
    assert all(loss.startswith(f"f: {words}") for loss, words in zip(lost, expected, strict=True)), lost


def lost_between(before, now, instances=False):
    package = __name__.partition(".")[0]
    return losses(
        *(class_surface("C", kind, kind() if instances else None, package=package) for kind in (before, now))
    )


def test_lost_members_are_named():
    class Before:
        limit = 1

        def __init__(self):
            self.size = self.rate = self._own = 0

        def __len__(self): ...
        def hook(self, a): ...
        def _helper(self): ...

    class Now:
        added = 1

        @property
        def size(self): ...
        def hook(self, a, b): ...

    assert lost_between(Before, Now, instances=True) == [
        "C.__len__ is gone",
        "C.hook: b is newly required",
        "C attributes: limit is gone",
        "C attributes: rate is gone",
    ]


def test_a_new_duty_of_subclasses_is_named():
    class Base(abc.ABC):
        @abc.abstractmethod
        def old(self): ...

    class Optional(Base):
        def new(self): ...

    class Demanding(Base):
        @abc.abstractmethod
        def new(self): ...

    class Shape(Protocol):
        def old(self): ...

    class Wider(Shape, Protocol):
        def new(self): ...

    assert lost_between(Base, Optional) == []
    assert lost_between(Base, Demanding) == ["C abstract methods: new is newly required"]
    assert lost_between(Optional, Demanding) == ["C abstract methods: new is newly required"]
    assert lost_between(Shape, Wider) == ["C abstract methods: new is newly required"]


def test_fields_keep_their_places():
    class Pair(NamedTuple):
        a: int
        b: int

    class Swapped(NamedTuple):
        b: int
        a: int

    @dataclasses.dataclass
    class Record:
        a: int

    @dataclasses.dataclass
    class Longer(Record):
        b: int = 0

    @dataclasses.dataclass
    class Stricter(Record):
        b: int

    assert "C(): a moved from position 1 to 2" in lost_between(Pair, Swapped)
    assert lost_between(Record, Longer) == []
    assert "C attributes: b is gone" in lost_between(Longer, Record)
    assert lost_between(Record, Stricter) == ["C(): b is newly required"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"--new": {}, "extra": {"nargs": "?"}, "--mode": {"metavar": "a|b|c"}}, []),
        ({"--json": None}, ["go flags: --json is gone"]),
        ({"--json": {}}, ["go flags: --json is gone"]),
        ({"--mode": {"metavar": "a|c"}}, ["go flags: --mode=b is gone"]),
        ({"--new": {"required": True}}, ["go required flags: --new is newly required"]),
        ({"extra": {}}, ["go positionals: extra is newly required"]),
        ({"run": None}, ["go positionals: run is gone", "go positionals: file moved from position 2 to 1"]),
    ],
)
def test_a_change_of_a_command_is_named_if_it_breaks_a_call(changes, expected):
    def command(arguments):
        parser = argparse.ArgumentParser()
        for name, options in arguments.items():
            if options is not None:
                parser.add_argument(name, **options)
        return command_surface("go", parser)

    arguments = {"run": {}, "file": {}, "--json": {"action": "store_true"}, "--mode": {"metavar": "a|b"}}
    assert losses(command(arguments), command(arguments | changes)) == expected
