import runpy
from pathlib import Path


def test_the_minimal_example(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "minimal.py"))
    assert capsys.readouterr().out == "320 tokens loaded\n"
