"""Where a learner's minibatches come from: a rollout, a replay of transitions or sequences, or a dataset."""
