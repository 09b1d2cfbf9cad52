"""Turn a model, or noisy trajectories, into an equation."""

GLASSWORK_API = 1
