"""Run explainers, fits and pipelines on a Ray cluster."""

GLASSWORK_API = 1
