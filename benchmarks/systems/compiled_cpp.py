"""RLtools, which compiles C++ for each configuration. It has no discrete actions."""

import sys

import gymnasium as gym
import numpy as np
import rltools
from rltools.src.accelerate import acceleration_flags

from systems.measuring import Figures, Pace, settings_of


def speed(workload: str, seed: int) -> Figures:
    w, pace = settings_of(workload), Pace()
    if not acceleration_flags("speed"):
        sys.exit("RLtools would be slow without a BLAS. Install one, such as Debian's libopenblas-dev.")

    def make_env() -> gym.Env:
        env = gym.wrappers.RescaleAction(gym.make(w["env"]), np.float32(-1), np.float32(1))
        env.reset(seed=seed)
        return env

    networks = {
        "BATCH_SIZE": w["batch_size"],
        "HIDDEN_DIM": w["hidden"][0],
        "NUM_LAYERS": len(w["hidden"]) + 1,
        "ACTIVATION_FUNCTION": w["activation"].upper(),
        "POLYAK": 1 - w["polyak_rate"],
    }
    # With one env, each `step` after the warm-up is one env step and one update.
    state = rltools.SAC(
        make_env,
        enable_evaluation=False,
        STEP_LIMIT=w["steps"],
        N_WARMUP_STEPS=w["warmup_steps"],
        GAMMA=w["gamma"],
        ALPHA=w["initial_temperature"],
        OPTIMIZER_ALPHA=w["learning_rate"],
        **{f"{role}_{name}": value for role in ("ACTOR", "CRITIC") for name, value in networks.items()},
    ).State(seed)
    for steps in range(1, w["steps"] + 1):
        state.step()
        pace.mark(steps, max(0, steps - w["warmup_steps"]))
    return pace.figures()
