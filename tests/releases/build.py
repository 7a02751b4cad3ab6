"""Earlier releases, built from git. Python takes one in place of today's code when it runs a
module in that release's folder."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASES = ["0b8625e"]
ROOT = Path(__file__).parents[2]


def built(commit):
    folder = ROOT / "build" / "releases" / commit
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            source, target = Path(scratch, "source.tar"), Path(scratch, "target")
            git = subprocess.run(["git", "archive", "-o", source, commit], cwd=ROOT, check=False)
            assert not git.returncode, f"no commit {commit} here: run git fetch --unshallow"
            install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target"]
            environment = os.environ | {"PDTRANSFER_SKIP_CUDA": "1"}
            subprocess.run([*install, target, source], env=environment, check=True, timeout=600)
            target.rename(folder)
    return folder
