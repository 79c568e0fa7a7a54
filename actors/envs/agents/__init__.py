"""PettingZoo envs, in which several agents play."""
