"""SAC. `covey.SAC` is its public name."""
