import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    """Makes a virtual environment outside the checkout, and returns its bin folder."""

    def make(name, *requirements):
        folder = Path(os.environ.get("LAUNCHER_ENVIRONMENTS") or tmp_path_factory.getbasetemp(), f"env-{name}")
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", *requirements], check=True)
        return folder / "bin"

    return make


@pytest.fixture
def flaky_command(tmp_path):
    """dist-convert, except that its first call fails. Each call adds a line to the file `calls` beside it."""
    script = tmp_path / "bin" / "dist-convert"
    script.parent.mkdir()
    script.write_text(
        f'#!/bin/sh\necho >> "{script.parent}/calls"\n[ "$(wc -l < "{script.parent}/calls")" -gt 1 ] || exit 1\n'
        f'exec "{sys.executable}" -m dist_convert "$@"\n'
    )
    script.chmod(0o755)
    return script
