"""Install Glasswork in each supported way, outside the checkout, and explain a model with each.

torch is installed once, in the environment that runs this script, and the new ones borrow it.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from email import message_from_bytes
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "docs" / "examples" / "glasswork-nudge"
PLUGINS = {"adapters", *(file.parent.name for file in ROOT.glob("plugins/*/pyproject.toml"))}
USE = """
import sys, torch, glasswork as gw, glasswork.testing
from importlib.metadata import entry_points
assert gw.__file__.startswith(sys.prefix), gw.__file__
assert {point.name for point in entry_points(group="glasswork")} == set(sys.argv[1:])
assert not gw.methods().broken, gw.methods().broken
net, x = torch.nn.Linear(4, 3), torch.ones(2, 4)
result = gw.explain("integrated_gradients", net, x, target=1)
torch.testing.assert_close(result.values, net.weight[1] * x)
result.report("report.html")
if "workbench" in sys.argv:
    import subprocess, urllib.request
    from glasswork_workbench import page
    with page.start() as server:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b"Glasswork" in direct.open(server.url).read()
    listed = subprocess.check_output([f"{sys.prefix}/bin/glasswork", "list"], text=True)
    assert "saliency" in listed and ("nudge" in listed) == ("nudge" in sys.argv)
if "nudge" in sys.argv:
    torch.testing.assert_close(gw.explain("nudge", net, x, target=1).values, 0.1 * result.values)
    glasswork.testing.check_explainer("nudge")
"""


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def pip(*arguments, python=sys.executable):
    run(python, "-m", "pip", "install", "--quiet", *arguments)


def requirements(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("METADATA"))
        needs = message_from_bytes(archive.read(name)).get_all("Requires-Dist")
    assert not [need for need in needs if need.startswith("glasswork")]
    return [need for need in needs if "extra ==" not in need]


def check(folder, targets, plugins):
    venv.create(folder)
    paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = Path(paths["scripts"], "python")
    pip(*targets, python=python)
    run(python, "-c", USE, *plugins, cwd=folder)
    print(f"passed: {folder.name}", flush=True)


def snapshot(folder):
    """Make a git repository of the working tree, so that uncommitted work is what gets checked."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=check", "-c", "user.email=check@example.invalid")
    for command in (("init", "-q"), ("add", "."), (*author, "commit", "-qm", "Snapshot")):
        run("git", *command, cwd=folder)
    return folder


with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    source = snapshot(scratch / "source")
    for project, out in (("", "bundle"), ("core", "members"), ("plugins/attribution", "members")):
        build = (sys.executable, "-m", "build", "--outdir", scratch / out, source / project)
        run(*build, stdout=subprocess.DEVNULL)  # It builds the wheel from the sdist.
    (wheel,) = scratch.glob("bundle/*.whl")
    pip(os.environ.get("GLASSWORK_TORCH", "torch"), *requirements(wheel))
    check(scratch / "wheel", [wheel, EXAMPLE], {*PLUGINS, "nudge"})
    check(scratch / "git-url", [f"git+{source.as_uri()}"], PLUGINS)
    check(scratch / "core-and-one-plugin", list(scratch.glob("members/*.whl")), {"attribution"})
