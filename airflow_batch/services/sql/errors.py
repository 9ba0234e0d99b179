"""How a SQL call fails."""

from airflow_batch.errors import ServiceError


class SqlError(ServiceError):
    """The database refused a statement or its values."""

    blames_row = False
    """The fault lies in a row's values, so the same statement may succeed with other rows."""


class SqlConstraintError(SqlError):
    """A row breaks a constraint."""

    blames_row = True


class SqlValueError(SqlError):
    """A value does not fit its column, or is of the wrong type for what the statement does with it."""

    blames_row = True


class SqlUnavailableError(SqlError, ConnectionError):
    """The database is out of reach, locked, full or read-only, which is no fault of the record."""

    repeatable = True


class SqlTimeoutError(SqlError, TimeoutError):
    """The call ran out of time, or waited too long for a lock, and was rolled back."""

    repeatable = True


class SqlConflictError(SqlError):
    """The database rolled the transaction back for the sake of another, as in a deadlock."""

    repeatable = True
    attempts = 5
    first_delay = 0.1
