"""A command line, and a page where a clinician corrects a model."""

GLASSWORK_API = 1
