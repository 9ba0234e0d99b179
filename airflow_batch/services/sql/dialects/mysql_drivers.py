"""Mends what MySQL's drivers do without a word: connecting in the clear, and reading an invalid date as null."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from airflow_batch.connections import ConnectionSetupError

_DATE_TYPES = (7, 10, 12)
"""The protocol's codes for TIMESTAMP, DATE and DATETIME."""


def require_tls(connection: Any, extras: Mapping[str, Any]) -> None:
    """Refuses a connection in the clear if its extras ask for TLS. MariaDB's client library takes that for a wish."""
    mode = str(extras.get("ssl_mode") or ("REQUIRED" if extras.get("ssl") else "PREFERRED")).upper()
    if mode in ("DISABLED", "PREFERRED") or extras.get("unix_socket"):
        return
    with closing(connection.cursor()) as cursor:
        cursor.execute("SHOW SESSION STATUS LIKE 'Ssl_cipher'")
        ciphers = [row["Value"] if isinstance(row, dict) else row[1] for row in cursor.fetchall()]
    if not any(ciphers):
        raise ConnectionSetupError(
            "The connection's extras ask for TLS, but the server does not offer it, so no query was sent. Turn TLS on "
            'at the server, or set "ssl_mode": "PREFERRED" to connect in the clear.'
        )


def keep_invalid_dates(connection: Any, driver: str) -> None:
    """Has a date such as 2026-03-00, which the server may hold, read as its text. PyMySQL does so by itself."""
    if driver == "mysqldb":
        connection.converter |= {code: partial(_date_or_text, connection.converter[code]) for code in _DATE_TYPES}
    elif driver == "mysqlconnector":
        from mysql.connector.conversion import MySQLConverter

        def convert(parse: Callable[[Any], Any]) -> Any:
            return staticmethod(lambda text, description=None: _date_or_text(parse, text))

        moment, day = convert(MySQLConverter._datetime_to_python), convert(MySQLConverter._date_to_python)
        methods = {"_date_to_python": day, "_datetime_to_python": moment, "_timestamp_to_python": moment}
        connection.converter_class = type("Converter", (MySQLConverter,), methods)


def _date_or_text(parse: Callable[[Any], Any], text: Any) -> Any:
    if (value := parse(text)) is not None:
        return value
    text = text if isinstance(text, str) else str(text, "ascii")
    return text.replace(" ", "T") if text.strip("0-:. ") else None  # All zeros is MySQL's own way to say "no date".
