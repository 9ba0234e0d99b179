"""How an HTTP call fails."""

from airflow_batch.errors import ServiceError


class HttpError(ServiceError):
    """An HTTP call failed."""


class HttpRequestError(HttpError):
    """The URL or a header cannot be sent as it is."""

    permanent = True


class HttpStatusError(HttpError):
    """The server answered with a status that is neither 2xx nor in `ok_statuses`."""


class HttpUnavailableError(HttpStatusError, ConnectionError):
    """The status is 429, 502, 503, 504, or 403 with a time to wait, which is no fault of the record."""

    attempts = 3


class HttpConnectionError(HttpError, ConnectionError):
    """The server could not be reached, or dropped the connection."""

    attempts = 3


class HttpLoginError(HttpError, ConnectionError):
    """The connection's token endpoint gave no token."""

    repeatable = True


class HttpTimeoutError(HttpError, TimeoutError):
    """The whole response did not arrive within `timeout`."""


class HttpResponseError(HttpError):
    """The response is not what it claims to be, or leads where we do not go."""


class HttpPagingError(HttpResponseError):
    """`paginate` does not fit the pages that the server sends."""

    permanent = True


class HttpNotReadyError(HttpError):
    """`until` did not come to hold within `give_up_after`."""

    permanent = True
