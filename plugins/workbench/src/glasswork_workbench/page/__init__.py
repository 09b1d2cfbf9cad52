"""A page on which a clinician reads a model's concepts and corrects them."""

from glasswork_workbench.page.server import Server, serve, start

__all__ = ["Server", "serve", "start"]
