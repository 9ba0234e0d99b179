"""XML elements as JSON values."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from airflow_batch.errors import LimitError
from airflow_batch.formats.files import FileError
from airflow_batch.values import TOO_DEEP

Element = Any

_XML_NAMESPACE = "http://www.w3.org/XML/1998/namespace"
_XSI = "{http://www.w3.org/2001/XMLSchema-instance}"
_NIL = f"{_XSI}nil"
_INLINE = re.compile(
    r"(\{.*\})?(a|abbr|b|bold|code|del|em|emph|emphasis|font|hi|i|ins|italic|mark|s|small|span|strong|sub|sup|u)",
    re.IGNORECASE,
)
"""The elements that only mark up text, and so may begin or end within a word."""
_EDGE = "\0"
"""Stands for the start or the end of any other element. XML cannot hold this character."""
_EDGE_BETWEEN_WORDS = re.compile(r"(?<=[\w.,;:!?%)])\0+(?=[\w(])")


def entity_error(place: str) -> FileError:
    return FileError(
        f"{place}: the XML has entities of its own. They are refused, since they can read other files and fill memory."
    )


class Values:
    """Converts the elements of one document. `lists` names the children that are lists even where there is one."""

    def __init__(self, path: str, lists: Collection[str]) -> None:
        self._path, self._lists = path, set(lists)
        self.names: dict[str, str] = {}
        """The results of `name` so far, by tag."""
        self._attributes: dict[str, str] = {}

    def name(self, element: Element) -> str:
        """The name as it is written, with its prefix."""
        if not isinstance(element.tag, str):
            raise entity_error(f"{self._path}, line {element.sourceline}")
        local = element.tag.rpartition("}")[2]
        name = self.names.setdefault(element.tag, f"{element.prefix}:{local}" if element.prefix else local)
        if local in self._lists:
            self._lists.add(name)
        return name

    def of(self, element: Element, room: int) -> Any:
        """The element's value, which may be nested `room` levels deep."""
        if room <= 0:
            raise LimitError(f"{self._path}, line {element.sourceline}: a record {TOO_DEEP}.")
        names, lists, value = self.names, self._lists, {}
        for key, attribute in element.items():
            if key == _NIL:
                if attribute.strip() in ("true", "1"):
                    return self._nil(element)
            else:
                value[self._attributes.get(key) or self._attribute(element, key)] = attribute
        text = element.text
        has_text = text and not text.isspace()
        for child in element:
            name = names.get(child.tag) or self.name(child)
            if len(child) or child.keys():
                member = self.of(child, room - 2)  # It may add both a list and an object.
            else:
                member = ((member := child.text) and member.strip()) or None
            if name not in value:
                value[name] = [member] if name in lists else member
            elif type(earlier := value[name]) is list:
                earlier.append(member)
            else:
                value[name] = [earlier, member]
            if (tail := child.tail) and not tail.isspace():
                has_text = True
        if not has_text:
            return value or None
        if len(element):
            text = _EDGE_BETWEEN_WORDS.sub(" ", "".join(_texts(element))).replace(_EDGE, "")
        if not value:
            return text.strip()
        value["#text"] = text.strip()
        return value

    def _nil(self, element: Element) -> dict[str, str] | None:
        """Null, unless the element has attributes of its own, such as a unit or the reason why it has no value."""
        own = {self._attribute(element, key): text for key, text in element.items() if not key.startswith(_XSI)}
        return own or None

    def _attribute(self, element: Element, key: str) -> str:
        namespace, _, local = key.removeprefix("{").rpartition("}")
        prefixes: Iterable[tuple[str | None, str]] = (element.nsmap | {"xml": _XML_NAMESPACE}).items()
        prefix = next((f"{prefix}:" for prefix, uri in prefixes if prefix and uri == namespace), "")
        return self._attributes.setdefault(key, f"@{prefix}{local}")


def _texts(element: Element) -> Iterator[str]:
    """All the text within an element, in the order of the document, and the edges of its children."""
    yield element.text or ""
    for child in element:
        edge = "" if _INLINE.fullmatch(child.tag) else _EDGE
        yield edge
        yield from _texts(child)
        yield edge + (child.tail or "")
