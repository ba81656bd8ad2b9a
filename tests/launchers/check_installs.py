"""The main job from a clean environment, as a user who can write to neither the package nor a home folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import models

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_installed_package_converts(how, environment, tiny, tmp_path):
    requirement = f"git+file://{ROOT}"
    if how == "wheel":
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, requirement], check=True
        )
        [requirement] = tmp_path.glob("*.whl")
    programs = environment(how, "--constraint", ROOT / "constraints.txt", requirement)

    # Mounts, because root can write to anything whatever its mode.
    read_only = 'for folder in "$0" "$HOME"; do mount --bind -o ro "$folder" "$folder" || exit; done; exec "$@"'
    guard = ["unshare", "--map-root-user", "--mount", "sh", "-c", read_only, programs.parent]
    stock = models.stock_convert(tiny, tmp_path / "stock", "int8")
    for ray in ("off", "local"):
        command = [*guard, programs / "dist-convert", "convert", tiny, ray, "-q", "int8", "--ray", ray, "--json"]
        variables = {
            key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "XDG_", "NUMBA_"))
        }
        finished = subprocess.run(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, check=True)
        assert json.loads(finished.stdout.splitlines()[-1])["executor"] == {"off": "threads", "local": "ray"}[ray]
        models.assert_same_files(tmp_path / ray, stock)
    assert not list(programs.parent.rglob("*.nbi"))
