"""Runs explainers, fits and Pipeline branches on a Ray cluster."""

from glasswork_ray.executor import Ray, WorkerError

GLASSWORK_API = 1

__all__ = ["Ray", "WorkerError"]
