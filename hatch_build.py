"""Builds the root distribution, which bundles the core, the adapters and every plugin.

Its dependencies, entry points and packages are read from the members' own `pyproject.toml` files.
"""

import tempfile
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

ROOT = Path(__file__).parent
MEMBERS = [ROOT / "core", ROOT / "adapters"]
MEMBERS += sorted(file.parent for file in ROOT.glob("plugins/*/pyproject.toml"))


class Metadata(MetadataHookInterface):
    """Merges the members' metadata."""

    def update(self, metadata: dict[str, Any]) -> None:
        """Fill in the dynamic fields."""
        files = [(member / "pyproject.toml").read_text("utf-8") for member in MEMBERS]
        projects = [tomllib.loads(text)["project"] for text in files]
        metadata["version"] = projects[0]["version"]
        metadata["dependencies"] = sorted({d for p in projects for d in p["dependencies"]})
        metadata["scripts"] = {k: v for p in projects for k, v in p.get("scripts", {}).items()}
        points = [p.get("entry-points", {}).get("glasswork", {}) for p in projects]
        metadata["entry-points"] = {"glasswork": {k: v for p in points for k, v in p.items()}}


class Bundle(BuildHookInterface):
    """Puts the members' packages in the wheel, or their folders on the path of an editable one."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Add the files."""
        sources = [member / "src" for member in MEMBERS]
        self.scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            paths = Path(self.scratch.name, "glasswork.pth")
            paths.write_text("".join(f"{source}\n" for source in sources), "utf-8")
            build_data["force_include_editable"] = {str(paths): paths.name}
        else:
            packages = [file.parent for source in sources for file in source.glob("*/__init__.py")]
            build_data["force_include"].update({str(path): path.name for path in packages})

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        """Remove the scratch folder."""
        self.scratch.cleanup()
