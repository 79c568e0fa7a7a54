"""DQN. `covey.DQN` is its public name."""
