"""What a Content-Type says about a body. Each function takes it in lower case."""

import codecs
import re

_JSON = re.compile(r"[^;]*[/+]json\s*(;|$)")
_XML = re.compile(r"[^;]*[/+]xml\s*(;|$)")
_TEXT = re.compile(r"^$|^text/|charset=|[/+]xml|json|yaml|csv|javascript|urlencoded")
_BINARY = re.compile(r"(image|audio|video|font)/(?!svg)|[^;]*(pdf|zip|octet-stream|openxmlformats|parquet|protobuf)")
"""Some servers add a charset to every type, and any bytes are valid Latin-1."""
_CHARSET = re.compile(r'charset="?([\w-]+)')
_XML_DECLARATION = re.compile(rb"""<\?xml[^>]{0,100}?\sencoding\s*=\s*["']([\w-]+)""")


def is_json(kind: str) -> bool:
    return _JSON.match(kind) is not None


def is_text(kind: str) -> bool:
    return _TEXT.search(kind) is not None and not _BINARY.match(kind)


def text_of(content: bytes, kind: str) -> str:
    """In the encoding that the response states, or else UTF-8. Raises `UnicodeError` or `LookupError`."""
    return content.decode(_stated_encoding(content, kind) or "utf-8").removeprefix("\ufeff")


def _stated_encoding(content: bytes, kind: str) -> str | None:
    if charset := _CHARSET.search(kind):
        return charset[1]
    if not _XML.match(kind):
        return None
    # XML states its own: by a byte order mark for UTF-16, and otherwise in its declaration.
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return declared[1].decode() if (declared := _XML_DECLARATION.match(content)) else None
