"""The run directory's database, from which results.csv, summary.json and the report are generated."""

import io
import json
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from blindprobe.arrays import Array
from blindprobe.errors import RunAborted, UsageError
from blindprobe.responses.response import Response
from blindprobe.serialization import from_dict, to_dict
from blindprobe.store.metadata import RUN_RECORD, SENT_COUNT, MetadataEntry
from blindprobe.store.record import RunRecord
from blindprobe.store.row import BestAttempt, BoundaryPair, Row, RowDetail, Status
from blindprobe.store.schema import FORMAT_VERSION, VERSION_1_TABLES, migrate_database

DATABASE_FILE_NAME = "run.db"
LOCK_FILE_NAME = "run.lock"
COUNTER_FILE_NAME = "sent.txt"
_MAX_BOUNDARY_PAIRS = 4
_BOUNDARY_PAIR_ORDER = "ORDER BY is_tight DESC, distance, name"
_MAX_BEST_ATTEMPTS = 4
_DISK_ERROR_NAMES = ("SQLITE_FULL", "SQLITE_IOERR")


class RunStore:
    """An open run directory. One process may write to it while any number of others read it."""

    def __init__(self, directory: Path, *, write: bool = False) -> None:
        self.directory = directory
        self._image_indices: dict[str, int] = {}
        with ExitStack() as resources:
            try:
                self._db = self._open_for_writing(resources) if write else self._open_for_reading(resources)
            except Timeout:
                raise UsageError(f"another process is running the audit in {directory}") from None
            except (OSError, sqlite3.DatabaseError) as error:
                raise UsageError(f"cannot open the run directory {directory}: {error}") from error
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        with self._translate_errors(), self._db:
            self._db.execute("BEGIN")
            yield

    # Metadata

    def has_metadata(self, entry: MetadataEntry[Any]) -> bool:
        return bool(self._execute_statement("SELECT 1 FROM facts WHERE key = ?", (entry.key,)))

    def get_metadata[T](self, entry: MetadataEntry[T]) -> T:
        """Return the stored value of `entry`, or its default if none is stored."""
        with self._translate_errors():
            columns = self._db.execute("SELECT value FROM facts WHERE key = ?", (entry.key,)).fetchone()
            value: T | None = json.loads(columns[0]) if columns else None
        return entry.default_factory() if value is None else value

    def set_metadata[T](self, entry: MetadataEntry[T], value: T) -> None:
        self._execute_statement("REPLACE INTO facts VALUES (?, ?)", (entry.key, json.dumps(value)))

    def load_record(self) -> RunRecord:
        if not self.has_metadata(RUN_RECORD):
            raise UsageError(
                f"the audit in {self.directory} stopped before it saved any results; run its command again"
            )
        with self._translate_errors():
            return RunRecord.from_dict(self.get_metadata(RUN_RECORD))

    def save_record(self, record: RunRecord) -> None:
        self.set_metadata(RUN_RECORD, record.to_dict())

    def get_sent_count(self) -> int:
        """Return the number of images sent to the victim, for any purpose.

        A crash or a full disk can truncate the counter file, which must not reset a cap. The database gives a lower
        bound: the count when the last command ended or, if that is larger, the number of journalled responses.
        """
        sent_count = _read_counter(self.directory)
        if sent_count is None:
            ((sent_count,),) = self._execute_statement("SELECT count(*) FROM replies")
        return max(sent_count, self.get_metadata(SENT_COUNT))

    def save_sent_count(self, sent_count: int) -> None:
        self.set_metadata(SENT_COUNT, sent_count)

    def get_pixel_digest(self, name: str) -> bytes | None:
        """Return the digest of the pixels of the image `name`, or None if the run has not read that image."""
        records = self._execute_statement("SELECT digest FROM images WHERE name = ?", (json.dumps(name),))
        return records[0][0] if records else None

    def save_pixel_digest(self, name: str, digest: bytes) -> None:
        self._execute_statement("REPLACE INTO images VALUES (?, ?)", (json.dumps(name), digest))

    # Rows

    def load_rows(self) -> list[Row]:
        """Return all rows, ordered by image index and then by attack."""
        return [row for _, row in self._load_indexed_rows()]

    def save_row(self, image_index: int, row: Row, detail: RowDetail) -> None:
        """Insert or replace `row`. `image_index` is the position of its image in the run's image list."""
        values = (image_index, json.dumps(row.attack), json.dumps(vars(row)), json.dumps(to_dict(detail)))
        self._execute_statement("REPLACE INTO results VALUES (?, ?, ?, ?)", values)
        self._image_indices[row.image] = image_index

    def reindex_rows(self, image_indices: Mapping[str, int]) -> None:
        """Renumber the rows by `image_indices`, and delete those of unlisted images. Call it within a transaction."""
        new_indices = {}
        for index, row in self._load_indexed_rows():
            if row.image in image_indices:
                new_indices[index] = image_indices[row.image]
            else:
                self._execute_statement("DELETE FROM results WHERE place = ?", (index,))
        for old_index, new_index in new_indices.items():  # negative temporary indices avoid key conflicts
            self._execute_statement("UPDATE results SET place = ? WHERE place = ?", (-1 - new_index, old_index))
        self._execute_statement("UPDATE results SET place = -1 - place")
        self._image_indices = {}

    def load_detail(self, row: Row) -> RowDetail:
        if row.image not in self._image_indices:
            self._image_indices = {stored_row.image: index for index, stored_row in self._load_indexed_rows()}
        key = (self._image_indices[row.image], json.dumps(row.attack))
        with self._translate_errors():
            (serialized_json,) = self._db.execute(
                "SELECT detail FROM results WHERE place = ? AND attack = ?", key
            ).fetchone()
            return from_dict(RowDetail, json.loads(serialized_json))

    def load_boundary_pairs(self) -> dict[str, BoundaryPair]:
        """Return the stored pairs by image name: tight pairs first, then by distance from the clean image."""
        entries = self._execute_statement(
            f"SELECT name, distance, meeting, failing, is_tight FROM witnesses {_BOUNDARY_PAIR_ORDER}"
        )
        with self._translate_errors():
            return {
                json.loads(name): BoundaryPair(
                    distance,
                    _deserialize_image(adversarial_bytes),
                    non_adversarial_bytes and _deserialize_image(non_adversarial_bytes),
                    bool(is_tight),
                )
                for name, distance, adversarial_bytes, non_adversarial_bytes, is_tight in entries
            }

    def save_boundary_pair(self, name: str, pair: BoundaryPair) -> None:
        """Store `pair` for the image `name`, if it ranks among the first `_MAX_BOUNDARY_PAIRS`."""
        non_adversarial_bytes = (
            None if pair.non_adversarial_image is None else _serialize_image(pair.non_adversarial_image)
        )
        values = (
            json.dumps(name),
            pair.distance,
            _serialize_image(pair.adversarial_image),
            non_adversarial_bytes,
            pair.is_tight,
        )
        self._execute_statement("REPLACE INTO witnesses VALUES (?, ?, ?, ?, ?)", values)
        retained_names_query = f"SELECT name FROM witnesses {_BOUNDARY_PAIR_ORDER} LIMIT ?"
        self._execute_statement(
            f"DELETE FROM witnesses WHERE name NOT IN ({retained_names_query})", (_MAX_BOUNDARY_PAIRS,)
        )

    def load_best_attempts(self) -> dict[str, BestAttempt]:
        """Return the stored best attempts by image name, the nearest to success first."""
        entries = self._execute_statement("SELECT * FROM best_attempts ORDER BY remaining_margin, name")
        with self._translate_errors():
            return {
                json.loads(name): BestAttempt(remaining_margin, _deserialize_image(image), _decode_response(*response))
                for name, remaining_margin, image, *response in entries
            }

    def save_best_attempt(self, name: str, attempt: BestAttempt) -> None:
        """Store `attempt` for the image `name`, if it is among the `_MAX_BEST_ATTEMPTS` nearest to success."""
        values = (
            json.dumps(name),
            attempt.remaining_margin,
            _serialize_image(attempt.image),
            *_encode_response(attempt.response),
        )
        self._execute_statement("REPLACE INTO best_attempts VALUES (?, ?, ?, ?, ?, ?)", values)
        retained_names_query = "SELECT name FROM best_attempts ORDER BY remaining_margin, name LIMIT ?"
        self._execute_statement(
            f"DELETE FROM best_attempts WHERE name NOT IN ({retained_names_query})", (_MAX_BEST_ATTEMPTS,)
        )

    # The response journal. `key` identifies the trial or clean query that requested a response.

    def list_response_digests(self, key: str) -> list[tuple[int, bytes]]:
        """Return (sequence number, image digest) of each response under `key`, in order."""
        return self._execute_statement("SELECT number, digest FROM replies WHERE job = ? ORDER BY number", (key,))

    def list_clean_queries(self) -> list[tuple[bytes, int]]:
        """Return (image digest, sequence number) of each clean query's response. Their key is the digest in hex."""
        return self._execute_statement("SELECT digest, number FROM replies WHERE job = lower(hex(digest))")

    def count_responses(self) -> Counter[bytes]:
        """Return the number of stored responses by image digest, over all keys."""
        return Counter(dict(self._execute_statement("SELECT digest, count(*) FROM replies GROUP BY digest")))

    def load_response(self, key: str, sequence_number: int) -> Response:
        query = "SELECT labels, scores, form FROM replies WHERE job = ? AND number = ?"
        with self._translate_errors():
            return _decode_response(*self._db.execute(query, (key, sequence_number)).fetchone())

    def save_response(self, key: str, sequence_number: int, digest: bytes, response: Response) -> None:
        self._execute_statement(
            "REPLACE INTO replies VALUES (?, ?, ?, ?, ?, ?)",
            (key, sequence_number, digest, *_encode_response(response)),
        )

    def delete_responses(self, key: str, matching: Response | None = None) -> None:
        """Delete the responses under `key`: all of them, or only those with the same labels as `matching`."""
        if matching is None:
            self._execute_statement("DELETE FROM replies WHERE job = ?", (key,))
        else:
            self._execute_statement(
                "DELETE FROM replies WHERE job = ? AND labels IS ?", (key, _encode_response(matching)[0])
            )

    def delete_all_responses(self) -> None:
        self._execute_statement("DELETE FROM replies")

    def _load_indexed_rows(self) -> list[tuple[int, Row]]:
        indexed_rows = []
        with self._translate_errors():
            for index, serialized_json in self._db.execute(
                "SELECT place, row FROM results ORDER BY place, attack"
            ).fetchall():
                values = json.loads(serialized_json)
                indexed_rows.append((index, Row(**values | {"status": Status(values["status"])})))
        return indexed_rows

    def _execute_statement(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        with self._translate_errors():
            return self._db.execute(statement, values).fetchall()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise `RunAborted` for a full or failing disk, and `UsageError` for a corrupt database."""
        try:
            yield
        except (sqlite3.DatabaseError, ValueError, TypeError, KeyError) as error:
            if str(getattr(error, "sqlite_errorname", "")).startswith(_DISK_ERROR_NAMES):
                raise RunAborted(
                    f"cannot write to {self.directory} ({error}); free some disk space and run the command again"
                ) from error
            raise _create_corruption_error(self.directory / DATABASE_FILE_NAME, error) from error

    def _open_for_reading(self, resources: ExitStack) -> sqlite3.Connection:
        if not (self.directory / DATABASE_FILE_NAME).is_file():
            raise UsageError(f"{self.directory} is not a run directory: it has no {DATABASE_FILE_NAME}")
        uri = f"{(self.directory / DATABASE_FILE_NAME).resolve().as_uri()}?mode=ro"
        db = resources.enter_context(closing(sqlite3.connect(uri, uri=True)))
        version = self._read_format_version(db)
        if version == FORMAT_VERSION:
            return db
        # A reader must not modify the directory, so migrate a copy. SQLite keeps an unnamed database in a temporary
        # file.
        database_copy = resources.enter_context(closing(sqlite3.connect("", isolation_level=None)))
        with self._translate_errors():
            db.backup(database_copy)
            migrate_database(database_copy, version)
        return database_copy

    def _open_for_writing(self, resources: ExitStack) -> sqlite3.Connection:
        self.directory.mkdir(parents=True, exist_ok=True)
        other_paths = [
            path for path in self.directory.iterdir() if path.name != LOCK_FILE_NAME and not path.name.startswith(".")
        ]
        not_empty_error = UsageError(f"{self.directory} contains other files; pass a new or empty directory to --out")
        if other_paths and not (self.directory / DATABASE_FILE_NAME).exists():
            raise not_empty_error
        db = resources.enter_context(
            closing(sqlite3.connect(self.directory / DATABASE_FILE_NAME, isolation_level=None))
        )
        if self._read_format_version(db) == 0 and any(
            not path.name.startswith(DATABASE_FILE_NAME) for path in other_paths
        ):
            raise not_empty_error
        resources.enter_context(FileLock(self.directory / LOCK_FILE_NAME, timeout=0))
        version = self._read_format_version(db)  # another process may have migrated it before the lock was acquired
        if version < FORMAT_VERSION:
            with self._translate_errors():
                migrate_database(db, version)
        # With these settings, a commit survives a killed process without an fsync.
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        resources.callback(_disable_wal_mode, db)
        return db

    def _read_format_version(self, db: sqlite3.Connection) -> int:
        """Return the format version of `db`, or 0 if it is empty.

        Raises `UsageError` for another program's database or a newer format.
        """
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
        if (tables or version) and not (version and tables >= VERSION_1_TABLES.keys()):
            raise UsageError(
                f"{self.directory} is not a run directory: its {DATABASE_FILE_NAME} was created by another program"
            )
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{self.directory} has format version {version}, and this blindprobe reads up to {FORMAT_VERSION}; "
                "upgrade blindprobe to open it"
            )
        return version


def read_sent_count(directory: Path) -> int:
    """Return the number of images that the run in `directory` has sent, opening its database only if necessary."""
    sent_count = _read_counter(directory)
    if sent_count is not None:
        return sent_count
    with RunStore(directory) as store:
        return store.get_sent_count()


def _read_counter(run_directory: Path) -> int | None:
    """Return the number in the counter file, or None if the file is missing or truncated."""
    path = run_directory / COUNTER_FILE_NAME
    content = path.read_bytes() if path.exists() else b""
    try:
        sent_count = int(content or 0)
    except ValueError as error:
        raise _create_corruption_error(path, error) from error
    return sent_count if content.endswith(b"\n") else None


def _create_corruption_error(path: Path, error: Exception) -> UsageError:
    return UsageError(f"{path} is corrupt ({error}); restore it from a backup, or pass another directory to --out")


def _disable_wal_mode(db: sqlite3.Connection) -> None:
    """Checkpoint `db` into one file, because a database in WAL mode cannot be opened from a read-only directory."""
    try:
        db.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE;")
    except sqlite3.DatabaseError:
        return  # a reader has it open or the disk is full; the database is consistent in both cases


def _encode_response(response: Response) -> tuple[str | None, bytes | None, str | None]:
    """Return the values of the columns `labels`, `scores` and `form` for `response`."""
    labels = None if response.labels is None else json.dumps(response.labels)
    extra_fields: dict[str, object] = {}
    scores = None
    if response.scores is not None:
        extra_fields["floats"] = _find_narrowest_exact_dtype(response.scores)
        scores = response.scores.astype(str(extra_fields["floats"])).tobytes()
    if response.refusal is not None:
        extra_fields["refusal"] = response.refusal
    if response.raw_text:
        extra_fields["words"] = response.raw_text
    if response.is_ranked:
        extra_fields["ranked"] = True
    if response.integers is not None:
        extra_fields |= {"integers": response.integers.tolist(), "type": response.integers.dtype.name}
    return labels, scores, json.dumps(extra_fields) if extra_fields else None


def _find_narrowest_exact_dtype(scores: Array) -> str:
    """Return the smallest float dtype that represents `scores` exactly.

    Most models' scores have at most 32 bits, and a response may contain many thousands of them.
    """
    with np.errstate(over="ignore", under="ignore"):
        return next((name for name in ("<f2", "<f4") if np.array_equal(scores.astype(name), scores)), "<f8")


def _decode_response(labels: str | None, scores: bytes | None, extras_json: str | None) -> Response:
    extra_fields = json.loads(extras_json or "{}")
    return Response(
        None if labels is None else tuple(json.loads(labels)),
        None if scores is None else np.frombuffer(scores, extra_fields.get("floats", "<f8")).astype(np.float64),
        refusal=extra_fields.get("refusal"),
        raw_text=extra_fields.get("words", ""),
        is_ranked=extra_fields.get("ranked", False),
        integers=np.array(extra_fields["integers"], extra_fields["type"]) if "integers" in extra_fields else None,
    )


def _serialize_image(image: Array) -> bytes:
    file = io.BytesIO()
    np.save(file, image)
    return file.getvalue()


def _deserialize_image(content: bytes) -> Array:
    image: Array = np.load(io.BytesIO(content))
    return image
