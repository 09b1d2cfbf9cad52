"""Explain a prediction by a learnt mask over its input."""

GLASSWORK_API = 1
