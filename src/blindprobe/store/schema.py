"""The tables of run.db, and the migrations from older format versions."""

import json
import sqlite3
from collections.abc import Callable
from typing import Any

from blindprobe.responses.access import Access
from blindprobe.responses.schema import OutputKind, ResponseSchema, ScoreScale
from blindprobe.serialization import from_dict, to_dict
from blindprobe.store.reason_code import ReasonCode

FORMAT_VERSION = 3
VERSION_1_TABLES = {
    "facts": "key TEXT PRIMARY KEY, value TEXT",
    "results": "place INTEGER, attack TEXT, row TEXT, detail TEXT, PRIMARY KEY (place, attack)",
    "images": "name TEXT PRIMARY KEY, digest BLOB",
    "replies": "job TEXT, number INTEGER, digest BLOB, labels TEXT, scores BLOB, PRIMARY KEY (job, number)",
}

# Format 1 identified these rows and runs only by their messages, so the texts must not change.
_VERIFICATION_PENDING_MESSAGE = (
    "the target turned out to answer at random, and this success has not been checked by repeats yet"
)
_CLEAN_MEETS_GOAL_MESSAGE = "the clean image meets the goal"
_CAP_REACHED_PREFIX = "the cap of"

# Format 2 had no reason codes, and stored pending work as errors with these messages.
_PENDING_CODES = {
    _VERIFICATION_PENDING_MESSAGE: ReasonCode.VERIFICATION_PENDING,
    "the budget was raised, and this search has not gone on yet": ReasonCode.SEARCH_PENDING,
    "the target's replies turned out to depend on their batch, and this search has not been repeated yet": (
        ReasonCode.SEARCH_PENDING
    ),
}
_CODES_BY_STATUS = {
    "broken": ReasonCode.VERIFIED,
    "held": ReasonCode.BUDGET_EXHAUSTED,
    "abstained": ReasonCode.REFUSAL_VERIFIED,
    "unstable": ReasonCode.NOT_REPEATABLE,
    "already_wrong": ReasonCode.CLEAN_MISCLASSIFIED,
    "not_applicable": ReasonCode.CLEAN_MEETS_GOAL,
}


def migrate_database(db: sqlite3.Connection, version: int) -> None:
    """Migrate `db` atomically from format `version` to `FORMAT_VERSION`. Version 0 is an empty database."""
    with db:
        db.execute("BEGIN")
        for migration in _MIGRATIONS[version:]:
            migration(db)
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _create_version_1(db: sqlite3.Connection) -> None:
    for name, columns in VERSION_1_TABLES.items():
        db.execute(f"CREATE TABLE {name} ({columns})")


def _migrate_1_to_2(db: sqlite3.Connection) -> None:
    db.execute("ALTER TABLE replies ADD COLUMN form TEXT")
    db.execute("CREATE TABLE witnesses (name TEXT PRIMARY KEY, distance REAL, meeting BLOB, failing BLOB)")
    db.execute("DELETE FROM facts WHERE key LIKE 'written off %'")
    metadata = {key: json.loads(value) for key, value in db.execute("SELECT key, value FROM facts")}
    _migrate_metadata_1_to_2(metadata)
    db.execute("DELETE FROM facts")
    db.executemany("INSERT INTO facts VALUES (?, ?)", [(key, json.dumps(value)) for key, value in metadata.items()])
    for row_id, row_text, detail_text in db.execute("SELECT rowid, row, detail FROM results").fetchall():
        row, detail = json.loads(row_text), json.loads(detail_text)
        _migrate_row_1_to_2(row, detail)
        values = (json.dumps(row), json.dumps(detail), row_id)
        db.execute("UPDATE results SET row = ?, detail = ? WHERE rowid = ?", values)


def _migrate_metadata_1_to_2(metadata: dict[str, Any]) -> None:
    access_limit = access = Access()
    if "settings" in metadata:
        settings, goal = metadata["settings"], metadata.pop("goal")["--goal"]
        access_limit = Access.from_options(settings["--access"], settings["--min-score"])
        schema = _convert_version_1_schema(metadata["behaviour"], goal)
        access = schema.get_effective_access(access_limit)
        metadata["behaviour"] = {"reading": schema.to_dict(), "random": metadata["behaviour"]["random"], "alone": False}
        settings |= {"--goal": goal, "--threshold": None, "--refusal": []}
        settings |= {"--access": access_limit.option_value, "--access scores": settings["--access"] == "scores"}
        if settings["--eps"].startswith("the smallest"):
            settings["--eps"] = "min"
    if "record" in metadata:
        record = metadata["record"]
        threat = {name: record.pop(name) for name in ("goal", "norm", "eps", "pixels", "budget", "access")}
        record["white_box"] = [attack for attack in record["attacks"] if attack.partition(":")[0] == "bim"]
        record["capped"] = record["stopped"].startswith(_CAP_REACHED_PREFIX)
        record["max_queries"] = _parse_option_value(record["command"], "--max-queries", int)
        record["max_cost"] = _parse_option_value(record["command"], "--max-cost", float)
        record["identity"] = metadata.get("model", {})
        record["threat"] = threat | {"threshold": None, "access": to_dict(access), "hidden": to_dict(access_limit)}


def _parse_option_value(command: list[str], option: str, value_type: Callable[[str], float]) -> float | None:
    """Return the value that follows `option` in `command`, or None if the option is absent."""
    return value_type(command[command.index(option) + 1]) if option in command else None


def _convert_version_1_schema(properties: dict[str, Any], goal: str) -> ResponseSchema:
    """Return the response schema that corresponds to the victim `properties` stored by format 1."""
    victim_access = from_dict(Access, properties["reveals"])
    if not victim_access.has_scores:
        scale = ScoreScale.LABELS
    elif properties["probabilities"]:
        scale = ScoreScale.PROBABILITIES
    else:
        scale = ScoreScale.LOGITS if victim_access.has_all_scores else ScoreScale.RAW
    has_variable_labels = goal not in ("untargeted", "targeted")
    return ResponseSchema(
        access=victim_access,
        kind=OutputKind.MULTI_LABEL if properties["independent"] and has_variable_labels else OutputKind.MULTICLASS,
        scale=scale,
        class_count=properties["classes"],
        decimals=properties["decimals"],
        is_empty_list_valid=has_variable_labels,
    )


def _migrate_row_1_to_2(row: dict[str, Any], detail: dict[str, Any]) -> None:
    detail["labels"], detail["wanted"] = (list(filter(None, row[name].split("|"))) for name in ("label", "target"))
    detail["recheck_due"] = row["stop_reason"] == _VERIFICATION_PENDING_MESSAGE
    if row["stop_reason"] == _CLEAN_MEETS_GOAL_MESSAGE:
        row["status"] = "not_applicable"


def _migrate_2_to_3(db: sqlite3.Connection) -> None:
    columns = "name TEXT PRIMARY KEY, remaining_margin REAL, image BLOB, labels TEXT, scores BLOB, form TEXT"
    db.execute(f"CREATE TABLE best_attempts ({columns})")
    db.execute("ALTER TABLE witnesses ADD COLUMN is_tight INTEGER DEFAULT 0")
    for row_id, row_text in db.execute("SELECT rowid, row FROM results").fetchall():
        row = json.loads(row_text)
        row["reason_code"] = _CODES_BY_STATUS.get(row["status"], ReasonCode.UNRECORDED)
        if row["status"] == "already_wrong" and not row["clean_label"] and "declines" in row["stop_reason"]:
            row["reason_code"] = ReasonCode.CLEAN_REFUSED
        if row["status"] == "error" and row["stop_reason"] in _PENDING_CODES:
            row["status"], row["reason_code"] = "pending", _PENDING_CODES[row["stop_reason"]]
        db.execute("UPDATE results SET row = ? WHERE rowid = ?", (json.dumps(row), row_id))


_MIGRATIONS: list[Callable[[sqlite3.Connection], None]] = [_create_version_1, _migrate_1_to_2, _migrate_2_to_3]
