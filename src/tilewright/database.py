"""The tuning database: one SQLite file, which any number of processes may write at once."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from tilewright.errors import Error

VERSION = 1
_APPLICATION = int.from_bytes(b"TwDb")
_BUSY_SECONDS = 60
_TABLES = (
    """CREATE TABLE trials (workload TEXT, target TEXT, threads INTEGER, decisions TEXT,
        trace TEXT, seconds REAL, ratio REAL, failure TEXT,
        PRIMARY KEY (workload, target, threads, decisions))""",
    """CREATE TABLE choices (workload TEXT, target TEXT, threads INTEGER, model TEXT,
        name TEXT, trace TEXT, ratio REAL, PRIMARY KEY (workload, target, threads, model))""",
)


class Trial(NamedTuple):
    """`ratio` is its time over the default's, measured side by side. A failed one has none."""

    workload: str
    target: str
    threads: int
    decisions: str
    trace: str | None
    seconds: float | None
    ratio: float | None
    failure: str | None


class Choice(NamedTuple):
    """What a model's kernel is compiled with. With no trace, the default was kept."""

    workload: str
    target: str
    threads: int
    model: str
    name: str
    trace: str | None
    ratio: float


class Database:
    """Use it in a `with`. With no path it lives in memory."""

    def __init__(self, path: str | os.PathLike[str] | None, must_exist: bool = False) -> None:
        self.path = None if path is None else Path(path).expanduser()
        if self.path and must_exist and not self.path.is_file():
            raise Error(f"{path}: there is no such tuning database")
        with self._explained():
            where = self.path.absolute() if self.path else ":memory:"
            self._connection = sqlite3.connect(where, _BUSY_SECONDS, isolation_level=None)
        try:
            self._check()
        except Error:
            self._connection.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._connection.close()

    def trials(self, workload: str | None = None) -> list[Trial]:
        query = "SELECT * FROM trials WHERE ?1 IS NULL OR workload = ?1 ORDER BY rowid"
        return [Trial(*row) for row in self._rows(query, workload)]

    def choices(self) -> list[Choice]:
        return [Choice(*row) for row in self._rows("SELECT * FROM choices ORDER BY ratio")]

    def add_trials(self, trials: Iterable[Trial]) -> None:
        with self._transaction() as sql:
            sql.executemany("INSERT OR REPLACE INTO trials VALUES (?,?,?,?,?,?,?,?)", trials)

    def choose(self, model: str, target: str, threads: int, choices: Iterable[Choice]) -> None:
        """Replaces all of a model's choices at once."""
        with self._transaction() as sql:
            key = model, target, threads
            sql.execute("DELETE FROM choices WHERE (model, target, threads) = (?,?,?)", key)
            sql.executemany("INSERT OR REPLACE INTO choices VALUES (?,?,?,?,?,?,?)", choices)

    def merge(self, other: "Database") -> None:
        """Adds the other's records. Where both chose for a kernel, the faster choice stays."""
        trials, choices = other.trials(), other.choices()
        with self._transaction() as sql:
            sql.executemany("INSERT OR IGNORE INTO trials VALUES (?,?,?,?,?,?,?,?)", trials)
            sql.executemany(
                """INSERT INTO choices VALUES (?,?,?,?,?,?,?)
                ON CONFLICT (workload, target, threads, model) DO UPDATE
                SET trace = excluded.trace, ratio = excluded.ratio WHERE excluded.ratio < ratio""",
                choices,
            )

    def export(self) -> Iterator[str]:
        """Every record, as a line of JSON."""
        for kind, records in (("trial", self.trials()), ("choice", self.choices())):
            for record in records:
                fields = record._asdict()
                for name in fields.keys() & {"decisions", "trace"}:
                    fields[name] = json.loads(fields[name] or "null")
                yield json.dumps({"version": VERSION, "kind": kind, **fields})

    def _check(self) -> None:
        is_empty = "SELECT count(*) = 0 FROM sqlite_master"
        if self._rows(is_empty)[0][0]:
            with self._transaction() as sql:
                # Another process may have got here first.
                for statement in _TABLES if sql.execute(is_empty).fetchone()[0] else ():
                    sql.execute(statement)
                    sql.execute(f"PRAGMA application_id = {_APPLICATION}")
                    sql.execute(f"PRAGMA user_version = {VERSION}")
        if self._rows("PRAGMA application_id") != [(_APPLICATION,)]:
            raise Error(f"{self.path} is not a tuning database of Tilewright's")
        if (version := self._rows("PRAGMA user_version")[0][0]) != VERSION:
            raise Error(f"{self.path}: database version {version} needs a newer Tilewright")

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._explained():
            return self._connection.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._explained(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise Error(f"{self.path}: cannot use it as a tuning database: {error}") from None
