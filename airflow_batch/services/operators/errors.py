"""What the errors of providers and their client libraries mean to a loop."""

from collections.abc import Iterator
from functools import cache
from itertools import islice

from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout

from airflow_batch.errors import TASK_ERRORS, TRANSIENT_ERRORS, BatchError, ServiceError

_CONNECTION_ERRORS = {
    "builtins.ConnectionError",
    "builtins.TimeoutError",
    "socket.gaierror",
    "aiohttp.ClientConnectionError",
    "asyncssh.ConnectionLost",
    "azure.ServiceRequestError",
    "azure.ServiceResponseError",
    "botocore.ConnectionError",
    "botocore.HTTPClientError",
    "google.ServiceUnavailable",
    "httpx.NetworkError",
    "httpx.TimeoutException",
    "paramiko.NoValidConnectionsError",
    "redis.ConnectionError",
    "requests.ConnectionError",
    "requests.Timeout",
    "smtplib.SMTPServerDisconnected",
}
"""By package and class, so that none of these libraries need be installed."""
_BUSY_STATUSES = (429, 502, 503, 504)
_POSTGRES_DOWN = ("08", "53300", "57P")
"""The starts of SQLSTATE codes: a broken connection, too many connections, and a server that stops or starts."""
_MYSQL_DOWN = (1040, 1053, 2002, 2003, 2006, 2013)
_LONGEST_CHAIN = 20


class UnsupportedError(BatchError):
    """An operator needs something that only a task of its own has."""


class _FinalError(ServiceError):
    permanent = True


class _UnavailableError(ServiceError, ConnectionError):
    """It is not `repeatable`, since an operator may have done part of its work before the service went down."""


def classified(error: Exception) -> Exception:
    """The error as the engine should see it: as final, as an outage, or as it is."""
    if isinstance(error, AirflowFailException | AirflowSensorTimeout):
        kind: type = _FinalError
    elif not isinstance(error, (*TRANSIENT_ERRORS, *TASK_ERRORS)) and any(map(_means_outage, _causes(error))):
        kind = _UnavailableError
    else:
        return error
    original: type = type(error)
    translated = _named_like(original, kind)(str(error))
    translated.__cause__ = error
    return translated


@cache
def _named_like(original: type, kind: type) -> type[Exception]:
    """A failure's `type`, and `retry.on`, go by the name that the provider gave its error."""
    return type(original.__name__, (kind,), {"__module__": original.__module__})


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Providers wrap their libraries' errors, often without `from`."""

    def chain(link: BaseException | None) -> Iterator[BaseException]:
        while link is not None:
            yield link
            link = link.__cause__ or link.__context__

    return islice(chain(error), _LONGEST_CHAIN)


def _means_outage(error: BaseException) -> bool:
    names = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(error).__mro__}
    if names & {"psycopg.OperationalError", "psycopg2.OperationalError"}:
        state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        # A refused login has no code either, and only the server's word for it tells it from no answer.
        is_refused = "FATAL" in str(error) and "the database system is" not in str(error)
        return state.startswith(_POSTGRES_DOWN) if state else not is_refused
    if names & {"MySQLdb.OperationalError", "pymysql.OperationalError", "mysql.Error"}:
        return bool(error.args) and error.args[0] in _MYSQL_DOWN
    return bool(names & _CONNECTION_ERRORS) or _status_of(error) in _BUSY_STATUSES


def _status_of(error: BaseException) -> object:
    """The HTTP status, where botocore, requests, httpx or aiohttp keep it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None) or getattr(error, "status", None)
