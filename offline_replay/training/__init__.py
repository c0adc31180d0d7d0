"""One run: the runner, gin, checkpoints, results, and the Dopamine shell round the learner."""
