"""Reads the Link header, as RFC 8288 defines it."""

import re

_PARAMETER = re.compile(r'\s*;\s*([^\s;,=]*)\s*(?:=\s*("(?:[^"\\]|\\.)*+"|[^;,]*))?')
_TARGET = re.compile(r"[\s,]*<([^>]*)>")


def next_link(header: str) -> str | None:
    """The target of the first link whose relations include `next`."""
    position = 0
    while target := _TARGET.match(header, position):
        position, relations = target.end(), None
        while parameter := _PARAMETER.match(header, position):
            position = parameter.end()
            if relations is None and parameter[1].lower() == "rel":
                relations = (parameter[2] or "").strip("\"' ").lower().split()
        if relations and "next" in relations:
            return target[1]
    return None
