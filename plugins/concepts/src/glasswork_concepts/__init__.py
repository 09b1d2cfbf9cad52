"""Explain a model by the concepts that its layers hold."""

GLASSWORK_API = 1
