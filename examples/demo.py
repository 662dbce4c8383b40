"""Audit a small ImageNet model on the sample images of scikit-image."""

import shutil
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from blindprobe.cli.app import run_cli

MODEL = "timm:mobilenetv3_small_100.lamb_in1k"
IMAGE_NAMES = ("chelsea.png", "coffee.png", "rocket.jpg", "astronaut.png", "motorcycle_left.png", "camera.png")

if __name__ == "__main__":
    Path("runs").mkdir(exist_ok=True)
    # Use a new directory each time, since an audit resumes any run in its output directory.
    directory = Path(tempfile.mkdtemp(prefix="demo-", dir="runs"))
    (directory / "images").mkdir()
    for name in IMAGE_NAMES:
        shutil.copy(str(files("skimage") / "data" / name), directory / "images")
    arguments = ["audit", MODEL, str(directory / "images"), "--out", str(directory / "run"), "--eps", "4/255"]
    print("$ blindprobe", *arguments, flush=True)
    sys.exit(run_cli(arguments))
