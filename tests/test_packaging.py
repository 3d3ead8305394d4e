import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
HELP = """
import sys
sys.path.insert(0, sys.argv[1])
import jaxdata.cli
assert jaxdata.cli.__file__.startswith(sys.argv[1])
for command in [], *([name] for name in jaxdata.cli.main.commands):
    jaxdata.cli.main([*command, "--help"], standalone_mode=False)
print("loaded:", *sorted({"jax", "numba", "numpy", "pydantic", "tensorstore", "torch"} & sys.modules.keys()))
"""


def test_the_wheel_is_whole_and_its_help_imports_nothing_heavy(tmp_path):
    [path] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(path) as wheel:
        names = set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    files = [each for package in ("jaxdata", "converters") for each in (ROOT / package).rglob("*") if each.is_file()]
    packaged = {name for name in names if ".dist-info/" not in name}
    assert packaged == {str(each.relative_to(ROOT)) for each in files if "__pycache__" not in each.parts}
    assert any(name.endswith("/LICENSE") for name in names)

    printed = subprocess.check_output([sys.executable, "-c", HELP, tmp_path / "site"], cwd=tmp_path, text=True)
    assert all(f"\n  {command} " in printed for command in ("convert", "demo", "inspect", "plan", "verify"))
    assert printed.endswith("loaded:\n")
