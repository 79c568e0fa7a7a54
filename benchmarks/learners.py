"""Whether four learners learn as well as one: each algorithm's defaults, on three seeds.

Each figure is the mean return of the final policy in 50 fresh episodes. The parts run inline, which gives the
bits that they have on any processes.
"""

import itertools
import tempfile

import covey

TASKS = {"dqn": ("CartPole-v1", 50_000), "ppo": ("CartPole-v1", 100_000), "sac": ("Pendulum-v1", 6_000)}


def score(algorithm: str, learners: int, seed: int) -> float:
    env, steps = TASKS[algorithm]
    quiet = {"inline": True, "preset": "off", "eval_every": 0, "progress": False}
    with tempfile.TemporaryDirectory() as folder:
        result = covey.train(algorithm, env, steps=steps, learners=learners, seed=seed, dir=folder, **quiet)
        return covey.evaluate(result.policy, episodes=50).mean_return


if __name__ == "__main__":
    for algorithm, learners in itertools.product(TASKS, (1, 4)):
        scores = ", ".join(f"{score(algorithm, learners, seed):.0f}" for seed in (1, 2, 3))
        print(f"{algorithm} with {learners}: {scores}", flush=True)
