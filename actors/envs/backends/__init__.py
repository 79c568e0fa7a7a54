"""The ways to step a batch of Gymnasium envs: one after another, or as a vector env."""
