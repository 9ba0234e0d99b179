"""How a SQL call fails."""

from airflow_batch.errors import ServiceError


class SqlError(ServiceError):
    """The database refused a statement or its values."""


class SqlConstraintError(SqlError):
    """A row breaks a constraint."""


class SqlUnavailableError(SqlError, ConnectionError):
    """The database is out of reach, locked or full, which is no fault of the record."""

    repeatable = True


class SqlTimeoutError(SqlError, TimeoutError):
    """The call ran out of time, and was rolled back."""

    repeatable = True


class SqlConflictError(SqlError):
    """The database rolled the transaction back for the sake of another, as in a deadlock."""

    repeatable = True
    attempts = 5
    first_delay = 0.1
