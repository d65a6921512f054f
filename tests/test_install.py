"""The contents of the wheel."""

import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parent.parent


def test_the_wheel_contains_the_whole_package_and_the_entry_point(tmp_path):
    (path,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(path) as wheel:
        names = set(wheel.namelist())
        (entry_points,) = (name for name in names if name.endswith(".dist-info/entry_points.txt"))
        assert "sidstream = sidstream.cli:main" in wheel.read(entry_points).decode()
    packaged = {name for name in names if ".dist-info/" not in name}
    files = (path for path in (ROOT / "sidstream").rglob("*") if path.is_file())
    assert packaged == {path.relative_to(ROOT).as_posix() for path in files if "__pycache__" not in path.parts}
    assets = {f"sidstream/quality/report/report.{kind}" for kind in ("html", "css", "js")}
    assert {"sidstream/py.typed", *assets} <= packaged
