"""Write the fixture of the current run format version: `PYTHONPATH=tests python -m support.remake_format_fixture`.

Never regenerate the fixture of a released version: it represents the run directories that users already have.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

from support import tints

import blindprobe
from blindprobe.store.schema import FORMAT_VERSION

FIXTURES_DIRECTORY = Path(__file__).resolve().parents[1] / "store" / "formats"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        image_directory = tints.save_dataset(Path("photos"), (tints.SMALL_MARGIN, tints.LARGE_MARGIN))
        blindprobe.audit("py:support.tints:model", image_directory, "run", attack="square", access="scores", budget=100)
        fixture_directory = FIXTURES_DIRECTORY / f"v{FORMAT_VERSION}"
        shutil.rmtree(fixture_directory, ignore_errors=True)
        shutil.copytree("run", fixture_directory, ignore=shutil.ignore_patterns("report.html", "run.lock"))
