"""A curriculum: the loop around a run makes its envs harder as the policy gets better.

python examples/curriculum.py --seeds 1 2 3
"""

import argparse
from typing import Any

import gymnasium as gym
from gymnasium import spaces

import covey

PINS = 12
COMBINATION = (2, 0, 3, 3, 1, 0, 2, 1, 3, 0, 1, 2)


class Lock(gym.Env[int, int]):
    """Set each pin in turn. A wrong move ends the episode, and only the open lock pays.

    An episode begins with `level` pins left. With all twelve, random play opens one lock in 17 million.
    """

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Discrete(PINS + 1), spaces.Discrete(4)
        self.level = PINS  # Evaluation gets no calls, and so always plays the whole task.

    def set_level(self, level: int) -> None:
        self.level = level

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.pin = PINS - self.level
        return self.pin, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        is_right = action == COMBINATION[self.pin]
        self.pin += int(is_right)
        is_open = self.pin == PINS
        return self.pin, float(is_open), is_open or not is_right, False, {}


SETTINGS = {"steps": 40_000, "envs_per_actor": 8, "rollout_steps": 32, "entropy_weight": 0.01}


def teach(run: covey.Run) -> None:
    """One more pin whenever most locks get opened."""
    (level, *_), wait = run.call_envs("level"), 0
    if run.steps == 0:  # A resumed run has its level already.
        run.call_envs("set_level", level := 1)
    for report in run:
        wait -= 1
        if wait <= 0 and level < PINS and report.metrics.get("charts/episodic_return", 0) > 0.7:
            run.call_envs("set_level", level := level + 1)
            wait = 3  # The next two reports still tell of the easier level.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    for seed in parser.parse_args().seeds:
        settings = {**SETTINGS, "seed": seed, "inline": True, "progress": False}
        alone = covey.train("ppo", Lock, **settings)
        with covey.start("ppo", Lock, **settings) as run:
            teach(run)
        scores = [result.summary["eval/episodic_return"].last.value for result in (alone, run.result)]
        print(f"Seed {seed}: {scores[0]:.0%} of locks opened without a curriculum, {scores[1]:.0%} with one.")


if __name__ == "__main__":
    main()
