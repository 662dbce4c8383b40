"""A victim and its images, for `blindprobe.audit` and for the reference implementations' oracle."""

import csv
import itertools
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax
from victims import small

import blindprobe
from blindprobe import Attack, Needs, Problem, Results, Search
from blindprobe.arrays import Array, to_unit_range
from blindprobe.attacks.problem import AttackLog
from blindprobe.options.victim import VictimOptions
from blindprobe.responses.response import get_index_labels
from blindprobe.responses.visible_scores import VisibleScores
from blindprobe.threat.model import ThreatModel
from blindprobe.threat.pixel_format import PixelFormat
from blindprobe.victims.factory import open_victim
from table.grid import BenchmarkSetting

MOBILENET = "timm:mobilenetv3_small_100.lamb_in1k"
_SMALL_OPTIONS = {"mean": "0,0,0", "std": "1,1,1", "input_range": "0,1", "layout": "nchw", "workers": 1}
_MOBILENET_OPTIONS = {"preprocess": "none", "size": "224", "workers": 1}


@dataclass(frozen=True)
class BenchmarkVictim:
    model: Any  # the first argument of `blindprobe.audit`
    options: dict[str, Any]  # the options that `model` requires
    image_directory: Path  # contains manifest.csv
    compute_logits: Callable[[Array], Array]  # maps one uint8 or float (H, W, C) image to its logits

    @classmethod
    def from_name(cls, name: str, image_directory: Path) -> BenchmarkVictim:
        spec, options = MOBILENET, _MOBILENET_OPTIONS
        if name == "small":
            image_directory = small.prepare_model(image_directory)
            spec, options = str(image_directory / "model.onnx"), _SMALL_OPTIONS
        float_victim = open_victim(spec, VictimOptions(**options), PixelFormat(is_quantized=False))
        return cls(
            spec,
            options,
            image_directory,
            lambda image: float_victim.query_images(to_unit_range(image)[None])[0].scores,
        )

    def get_visible_scores(self, image: Array, threat: ThreatModel) -> VisibleScores:
        log_probabilities = log_softmax(self.compute_logits(image).astype(np.float64))
        return threat.access.restrict_scores(
            VisibleScores(get_index_labels(len(log_probabilities)), log_probabilities, is_indexed=True)
        )

    def audit_images(
        self, setting: BenchmarkSetting, image_paths: Collection[str], directory: Path, **options: Any
    ) -> Results:
        """Audit the images with the absolute `image_paths`. Repeating the call resumes the run in `directory`."""
        rows = [row for row in self._read_manifest() if row["image"] in image_paths]
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / "images.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
        options |= self.options | setting.options
        return blindprobe.audit(self.model, directory / "images.csv", directory / "run", processes=1, **options)

    def collect_problems(self, setting: BenchmarkSetting, half: str) -> dict[str, Problem]:
        """Return the `Problem` of each of the setting's images: the first in `half` that an audit would attack."""
        names = [row["image"] for row in self._read_manifest()]
        names = names[: len(names) // 2] if half == "first" else names[len(names) // 2 :]
        collector = _ProblemCollector()
        with tempfile.TemporaryDirectory() as temporary_directory:
            results = self.audit_images(setting, names, Path(temporary_directory), attack=collector, surrogates="none")
        problems_by_image = {row.image: collector.problems.get(row.method) for row in results.rows}
        usable_problems = ((name, problems_by_image[name]) for name in names if problems_by_image[name] is not None)
        return dict(itertools.islice(usable_problems, setting.image_count))

    def _read_manifest(self) -> list[dict[str, str]]:
        with (self.image_directory / "manifest.csv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        for row in rows:
            for column in ("image", "start"):
                row[column] = str(self.image_directory.resolve() / row[column])
        return rows


@dataclass(frozen=True)
class _ProblemCollector(Attack):
    """Stores each problem, keyed by the `method` of its result row, and sends no queries."""

    problems: dict[str, Problem] = field(default_factory=dict, repr=False)

    needs = Needs(scores=False, start=True)

    def get_parameters(self, threat: ThreatModel) -> dict[str, object]:
        return {}

    def search(self, problem: Problem, rng: np.random.Generator) -> Search:
        problem.log.method = f"problem {len(self.problems)}"
        self.problems[problem.log.method] = replace(problem, log=AttackLog())
        yield from ()
        return "the problem was only collected"
