"""A disk cache of results, with one JSON file per setting and attack."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from table.grid import BenchmarkSetting
from table.runners import get_equivalent_setting

QueryCounts = dict[str, int | None]  # for each image, the query count at the first success, or None


@dataclass(frozen=True)
class ResultCache:
    directory: Path

    def read_query_counts(self, setting: BenchmarkSetting, attack_name: str) -> QueryCounts:
        path = self._get_path(setting, attack_name)
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}

    def write_query_counts(self, setting: BenchmarkSetting, attack_name: str, query_counts: QueryCounts) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        path = self._get_path(setting, attack_name)
        temporary_path = path.with_suffix(".draft")
        temporary_path.write_text(json.dumps(query_counts), encoding="utf-8")
        temporary_path.replace(path)

    def get_run_directory(self, setting: BenchmarkSetting, attack_name: str) -> Path:
        """Return the run directory from which an unfinished audit resumes."""
        return self._get_path(setting, attack_name).with_suffix(f".{setting.image_count}-photos")

    def remove_run(self, setting: BenchmarkSetting, attack_name: str) -> None:
        shutil.rmtree(self.get_run_directory(setting, attack_name), ignore_errors=True)

    def _get_path(self, setting: BenchmarkSetting, attack_name: str) -> Path:
        setting = get_equivalent_setting(attack_name, setting)
        return self.directory / quote(
            f"{setting.name}_{setting.eps}_{setting.budget}_{attack_name}.json".replace("/", "_"), safe=""
        )
