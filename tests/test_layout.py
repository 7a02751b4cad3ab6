"""Rules on the package's shape that the import linter cannot hold."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

SOURCES = sorted((Path(__file__).parents[1] / "pdtransfer").rglob("*.py"))


def test_a_folder_can_be_taken_in_at_a_glance():
    counts = Counter(source.parent for source in SOURCES)
    assert counts and not [folder for folder, count in counts.items() if count > 16]


def test_no_file_has_outgrown_one_job():
    assert not [source for source in SOURCES if len(source.read_text().splitlines()) > 500]


def test_the_cache_server_and_its_index_load_no_torch():
    modules = "pdtransfer.cache.server.server, pdtransfer.cache.client.index"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
