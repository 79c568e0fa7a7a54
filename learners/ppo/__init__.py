"""PPO. `covey.PPO` is its public name."""
