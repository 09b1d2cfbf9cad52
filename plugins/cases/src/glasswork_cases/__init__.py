"""Explain a prediction by examples and counterfactuals."""

GLASSWORK_API = 1
