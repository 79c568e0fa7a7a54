"""Plays envs straight through, and again with a restore in the middle."""

import sys
import textwrap
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from covey.actors.envs.resumable import ResumableBatch
from covey.common.seeding import Globals
from covey.common.state import decode, encode
from tests.helpers import recipe_of

TEMPLATE = """
import array, collections, dataclasses, datetime, decimal, enum, fractions, functools, hashlib, heapq, io
import itertools, logging, os, pathlib, queue, random, re, socket, threading, time, types, uuid, zlib

import gymnasium as gym
import numpy as np

{module}

class Env({base}):
    observation_space, action_space = gym.spaces.Box(0, 20, (1,)), gym.spaces.Discrete(2)

    def __init__(self, **arguments):
        super().__init__()
{init}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
{reset}
        return np.zeros(1, np.float32), {{}}

    def step(self, action):
        self.time += 1
        n = int(self.np_random.integers(1000)) * 2 + int(action)
{step}
        reward = zlib.crc32(repr({shown}).encode()) / 2**32 if self.time == 20 else 0.0
        return np.array([self.time], np.float32), reward, self.time == 20, False, {{}}

{methods}
"""


@dataclass
class Case:
    """An env with episodes of 20 steps. `shown` decides the last reward, and `n` is new at each step."""

    init: str
    step: str
    shown: str = "self.x"
    module: str = ""
    reset: str = ""
    methods: str = ""
    base: str = "gym.Env"

    def write(self, folder):
        """Returns the env's reference."""
        parts = {
            name: textwrap.indent(textwrap.dedent(getattr(self, name)), " " * depth)
            for name, depth in (("init", 8), ("step", 8), ("reset", 8), ("methods", 4), ("module", 0))
        }
        (folder / "case.py").write_text(TEMPLATE.format(shown=self.shown, base=self.base, **parts))
        return f"{folder}/case.py:Env"


def anew(env):
    """As in a new process: an env's file is run again when it is next named."""
    for name, module in list(sys.modules.items()):
        if name.startswith("_covey_file_") and isinstance(env, str) and env.startswith(module.__file__):
            del sys.modules[name]
    return env


def play(envs, steps, seed):
    generator, seen = np.random.default_rng(seed), []
    for _ in range(steps):
        step = envs.step(envs.random_actions(generator))
        seen.append([column.tobytes() for column in (*step.inputs.values(), step.reward, step.terminated)])
    return seen


def resume(env, stops=(47, 25), more=50, count=2, native=False, **arguments):
    """Returns whether the restored envs went on as the first did, and covey's reasons to doubt that."""

    def opened():
        recipe = recipe_of(anew(env), native, **arguments)
        return closing(ResumableBatch(recipe, count, 0, "actor 0", tolerant=False))

    stretches = list(enumerate((*stops, more)))
    with Globals(0).active():
        batch = opened()
        with batch as envs:
            envs.start()
            expected = [play(envs, steps, seed) for seed, steps in stretches]
    found, reasons, saved, generators = [], [], None, None
    for seed, steps in stretches:
        worker = Globals(0)
        with worker.active():
            batch = opened()
            envs = batch.thing
            reasons += envs.set_state(decode(saved, "a test")) if saved else envs.start()
        if saved:
            worker.set_state(generators)
        with worker.active(), batch:
            found.append(play(envs, steps, seed))
            saved = encode(envs.get_state())
        generators = worker.get_state()
    return found == expected, reasons
