"""One database: its transactions, and what their failures mean."""

import math
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from airflow_batch.connections import ConnectionSetupError, sql_hook
from airflow_batch.errors import TASK_ERRORS, BatchError
from airflow_batch.services.secrets import Secrets
from airflow_batch.services.sql.dialects import Dialect
from airflow_batch.services.sql.engines import Opened, open_engine, open_sqlite
from airflow_batch.services.sql.errors import SqlError, SqlTimeoutError, SqlUnavailableError

_NOISE = re.compile(r"^(LINE \d+:.*|\s*\^\s*)$", re.M)
_CONTEXT = re.compile(r'^CONTEXT:(?:.*?COPY .*?, line \d+(, column .*?)(?:: ".*)?|.*)$', re.M)
_MESSAGE_WIDTH = 500
_MISTAKES = (ImportError, ArgumentError, ValueError, TypeError)


@dataclass
class Transaction:
    connection: Connection
    dialect: Dialect
    timeout: float | None
    deadline: float
    has_effects: bool = False
    is_undoable: bool = True

    def expect_effects(self, *, is_undoable: bool) -> None:
        """To be called before sending what must not be done twice. `is_undoable`: a rollback is sure to undo it."""
        self.dialect.mark_start(self.connection)
        self.has_effects, self.is_undoable = True, is_undoable

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            fate = "and was rolled back" if self.is_undoable else "and may have taken effect"
            raise SqlTimeoutError(f"The query timed out after {self.timeout:g} s, {fate}.") from None


class Database:
    """Connects when it is first used. It is safe to call from many threads."""

    def __init__(self, target: str | Path, concurrency: int = 1, timeout: float | None = None) -> None:
        """`target` is a connection's id, or a SQLite file."""
        self.name, self._concurrency, self._timeout = str(target), concurrency, timeout
        self._hook = None if isinstance(target, Path) else sql_hook(target)
        self._secrets = Secrets(self._hook.connection.password) if self._hook else Secrets()
        self._open: Opened | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        if self._open:
            self._open.engine.dispose()

    @property
    def dialect(self) -> Dialect:
        with self._connecting():
            return self._opened().dialect

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[Transaction]:
        """Commits unless there is an error, or the caller will have given up by the time that the commit is done."""
        timeout = self._timeout
        deadline = time.monotonic() + timeout - min(timeout / 20, 1) if timeout else math.inf
        with self._connecting():
            engine, dialect = self._opened()
            connection = engine.connect()
        transaction = Transaction(connection, dialect, timeout, deadline)
        committing = committed = False
        try:
            with self.translating(transaction):
                connection.begin()
                transaction.check_time()
                transaction.dialect.begin(connection, writes=writes, deadline=deadline)
                yield transaction
                transaction.check_time()
                committing = True
                connection.commit()
                committed = True
        except SqlError as error:
            if transaction.has_effects and committing and connection.invalidated:
                error.repeatable = False
                _add_sentence(error, "The commit had been sent, and may have taken effect.")
            elif transaction.has_effects and not self._undo(transaction, error):
                error.repeatable, error.partly_applied = False, True
                _add_sentence(error, "The database cannot undo what came before that, so it is not sent again.")
            raise
        finally:
            if not committed:
                _roll_back(connection)
            connection.close()

    def _undo(self, transaction: Transaction, error: SqlError) -> bool:
        """Whether all of a failed transaction is undone."""
        if not transaction.connection.invalidated:
            with suppress(SqlError), self.translating(transaction):
                return transaction.dialect.undo(transaction.connection, error)
        return transaction.is_undoable

    @contextmanager
    def translating(self, transaction: Transaction) -> Iterator[None]:
        """Raises the errors of SQLAlchemy and of the driver, which fast paths call directly, as `SqlError`s."""
        connection = transaction.connection
        driver_error: Any = connection.dialect.loaded_dbapi.Error
        try:
            yield
        except (SQLAlchemyError, driver_error, OverflowError, ValueError) as error:  # The last two are for odd values.
            cause: Any = getattr(error, "orig", None) or error
            is_unseen = isinstance(error, driver_error) and not connection.invalidated
            if is_unseen and connection.dialect.is_disconnect(cause, connection.connection, None):
                connection.invalidate()
            if connection.invalidated:
                raise SqlUnavailableError(f"The connection to {self.name!r} was lost: {self._words(cause)}") from None
            transaction.check_time()
            raise transaction.dialect.classify(cause)(self._words(cause)) from None

    def _opened(self) -> Opened:
        with self._lock:
            if self._open is None:
                if self._hook:
                    self._open = open_engine(self._hook, self._concurrency)
                else:
                    Path(self.name).parent.mkdir(parents=True, exist_ok=True)
                    self._open = open_sqlite(URL.create("sqlite", database=self.name))
            return self._open

    @contextmanager
    def _connecting(self) -> Iterator[None]:
        try:
            yield
        except (BatchError, *TASK_ERRORS):
            raise
        except Exception as error:  # A hook may raise the errors of any driver, and of whatever issues its tokens.
            words = self._words(getattr(error, "orig", None) or error)
            if isinstance(error, _MISTAKES) or isinstance(error.__context__, ImportError):
                raise ConnectionSetupError(
                    f"The connection {self.name!r} cannot be opened. Check its extras and its driver. {words}"
                ) from None
            failure = SqlUnavailableError(f"Cannot connect to {self.name!r}: {words}")
            failure.unreachable = True
            raise failure from None

    def _words(self, error: BaseException) -> str:
        """The driver's own words on one line, without the statement, values and link that SQLAlchemy adds."""
        match error.args:
            case (int(code), str(words)):  # As MySQL's drivers have it.
                words = f"{words} (error {code})"
            case (words, *_) if isinstance(error, SQLAlchemyError):
                words = str(words)
            case _:
                words = str(error)
        words = _CONTEXT.sub(lambda context: f"({context[1][2:]})" if context[1] else "", _NOISE.sub("", words))
        message = " ".join(self._secrets.mask_message(words).split())
        return message if len(message) <= _MESSAGE_WIDTH else f"{message[:_MESSAGE_WIDTH]}..."


def _add_sentence(error: SqlError, sentence: str) -> None:
    error.args = (f"{str(error).removesuffix('.')}. {sentence}",)


def _roll_back(connection: Connection) -> None:
    """If this fails, the server has lost the session and rolls back itself."""
    try:
        if not connection.invalidated:
            # SQLAlchemy takes a refused commit for the end of the transaction, but SQLite keeps that one open.
            connection.dialect.do_rollback(connection.connection)
    except connection.dialect.loaded_dbapi.Error:
        connection.invalidate()
