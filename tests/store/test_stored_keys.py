"""A renamed field must keep its serialised key, or run directories of earlier releases could not be read."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from support.remake_format_fixture import FIXTURES_DIRECTORY

from blindprobe.auditing.preflight.surrogate_config import SurrogateConfig
from blindprobe.engine.victim_properties import VictimProperties
from blindprobe.serialization import to_dict
from blindprobe.store import metadata
from blindprobe.store.run_store import DATABASE_FILE_NAME, RunStore

FIXTURE_DIRECTORY = FIXTURES_DIRECTORY / "v3"


def read_database(run_directory):
    """Return the metadata by key, and each stored (row, detail), as parsed JSON."""
    with closing(sqlite3.connect(f"{(run_directory / DATABASE_FILE_NAME).as_uri()}?mode=ro", uri=True)) as database:
        metadata_entries = {key: json.loads(value) for key, value in database.execute("SELECT key, value FROM facts")}
        results = database.execute("SELECT row, detail FROM results ORDER BY place").fetchall()
    return metadata_entries, [tuple(map(json.loads, result)) for result in results]


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "run")


def test_record_properties_and_rows_are_rewritten_unchanged(run_directory):
    expected_contents = read_database(run_directory)
    with RunStore(run_directory, write=True) as store:
        store.save_record(store.load_record())
        VictimProperties.from_store(store).save_to_store(store)
        for index, row in enumerate(store.load_rows()):
            store.save_row(index, row, store.load_detail(row))
    assert read_database(run_directory) == expected_contents


def test_surrogate_configuration_keys_match_fixture(run_directory):
    metadata_entries, _ = read_database(run_directory)
    assert to_dict(SurrogateConfig()).keys() == metadata_entries["guidance"].keys()


def test_metadata_keys_match_fixture(run_directory):
    metadata_entries, _ = read_database(run_directory)
    declared_keys = [entry.key for entry in vars(metadata).values() if isinstance(entry, metadata.MetadataEntry)]
    # The fixture lacks the keys of targeted runs ("pairs"), extended runs ("earlier budgets") and sweeps ("carried").
    assert sorted(declared_keys) == sorted([*metadata_entries, "pairs", "earlier budgets", "carried"])


def test_summary_settings_keys_match_fixture(run_directory):
    summary = json.loads((run_directory / "summary.json").read_text("utf-8"))
    with RunStore(run_directory) as store:
        assert [*store.load_record().to_settings(), "effective_eps"] == list(summary["settings"])
