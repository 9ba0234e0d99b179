"""XML: each element at the pointer is a record.

The parser builds its tree a block at a time. After each block, the elements that have ended are read and removed, so
memory stays flat, and Python is not called for the events of each element.
"""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from lxml import etree

from airflow_batch.errors import LimitError, did_you_mean
from airflow_batch.formats import text
from airflow_batch.formats.chunk import Chunk
from airflow_batch.formats.files import File, FileError
from airflow_batch.formats.options import Part, ReadOptions
from airflow_batch.formats.xml_values import Element, Values, entity_error
from airflow_batch.values import MAX_NESTING, encode_lines

BYTES_PER_NODE = 64
"""A record may have an element or an attribute for so many bytes of its limit. Each takes about 250 in memory."""

_MOST_NAMES = 1000
_ABOUT_THE_DOCUMENT = re.compile(r"(.*:)?(meta(data)?|head|info|summary|.*(header|footer|trailer))", re.IGNORECASE)
_ABOUT_THE_FEED = re.compile(
    r".*:.*|author|category|channel|cloud|contributor|generator|image|link|skip(Days|Hours)|text[Ii]nput|"
    r"(sub)?title|rights|description"
)
"""The elements of RSS and Atom, and of their extensions, that may repeat or have children, and are no entries."""
_FEEDS = (["rss", "channel", "item"], ["feed", "entry"], ["RDF", "item"])


def plan(file: File, options: ReadOptions) -> list[tuple[int, Part]]:
    return [(file.size, {})]


def read(file: File, options: ReadOptions, part: Part) -> Iterator[Chunk]:
    try:
        yield from _chunks(file, options)
    except etree.XMLSyntaxError as error:
        advice = " If it declares the wrong encoding, give encoding." if "encod" in error.msg.lower() else ""
        raise FileError(f"{file.path} is cut off, or is not well-formed XML: {error.msg}.{advice}") from None


def _chunks(file: File, options: ReadOptions) -> Iterator[Chunk]:
    blocks = text.blocks(file, options.encoding)
    head, first_root = _start(file, blocks, options)
    found = _Records(file.path, options, first_root)
    parser, root, size, nodes = _parser(options, first_root.tag), None, 0, 0
    for block in chain(head, blocks, [b""]):
        parser.feed(block) if block else parser.close()
        for _, element in parser.read_events():
            root = element if root is None else root
        _refuse_unknown_entities(parser, file.path)
        if root is not None and found.take(root, 1, has_ended=not block):
            size = nodes = 0
        else:
            _check_size(file.path, size := size + len(block), nodes := nodes + _nodes_in(block))
        if records := found.records:
            found.records = []
            yield Chunk(len(records), encode_lines(records))
    found.check_pointer()


def _nodes_in(block: bytes) -> int:
    """About how many elements and attributes begin in a block."""
    return block.count(b"<") - block.count(b"</") + block.count(b'="') + block.count(b"='")


def _check_size(path: str, size: int, nodes: int) -> None:
    advice, most_nodes = (
        "The pointer may name an element that holds all the records. ",
        text.max_record_size() // BYTES_PER_NODE,
    )
    if size > text.max_record_size():
        raise text.too_large(path, advice)
    if nodes > most_nodes:
        raise LimitError(
            f"{path}: a record has more than {most_nodes:,} elements and attributes. "
            f"{advice}The limit grows with [batch] max_record_mb."
        )


class _NoDtd(etree.Resolver):
    """Answers each request for a DTD with an empty one. Without `collect_ids`, libxml2 asks despite `load_dtd`."""

    def resolve(self, system_url: Any, public_id: Any, context: Any = None) -> Any:
        return self.resolve_string("", context, base_url=None)


def _parser(options: ReadOptions, tag: str | None = None) -> Any:
    parser = etree.XMLPullParser(
        events=("start",),
        tag=tag,
        # By default the document declares its encoding. One that the stage names has been turned into UTF-8.
        encoding="utf-8" if options.states_encoding or not text.is_utf8(options.encoding) else None,
        resolve_entities=False,
        load_dtd=False,
        no_network=True,
        remove_comments=True,
        remove_pis=True,
        collect_ids=False,
    )
    parser.resolvers.add(_NoDtd())
    return parser


def _start(file: File, blocks: Iterator[bytes], options: ReadOptions) -> tuple[list[bytes], Element]:
    """The blocks up to the root element, and that element. A document that declares entities gets no further."""
    parser, head, size = _parser(options), list[bytes](), 0
    for block in blocks:
        # A line break before the declaration is a common mistake, which the parser would not forgive.
        if not (block := block if head else block.lstrip(b" \t\r\n")):
            continue
        head.append(block)
        if (size := size + len(block)) > text.max_record_size():
            raise text.too_large(file.path)
        for start in range(0, len(block), 256):
            try:
                parser.feed(block[start : start + 256])
            finally:
                root = next((element for _, element in parser.read_events()), None)
                declarations = None if root is None else root.getroottree().docinfo.internalDTD
                if declarations is not None and declarations.entities():
                    raise entity_error(file.path)
            _refuse_unknown_entities(parser, file.path)
            if root is not None:
                return head, root
    if not head:
        raise FileError(f"{file.path} is empty, which XML cannot be.")
    return head, parser.close()


def _refuse_unknown_entities(parser: Any, path: str) -> None:
    """A parser that resolves no entities only logs one that it does not know, and then drops text."""
    for entry in parser.feed_error_log:
        if entry.type_name.endswith("UNDECLARED_ENTITY"):
            raise FileError(
                f"{path}, line {entry.line}: {entry.message.strip()}. Only XML's own five entities are read, "
                "and numbered characters such as &#160;."
            )


class _Records:
    """Takes the records out of a tree that is still growing."""

    def __init__(self, path: str, options: ReadOptions, root: Element) -> None:
        self._path, self._values = path, Values(path, options.lists or ())
        self._name = self._values.name
        self._steps = (options.pointer or "").rstrip("/").split("/")[1:]
        self.records: list[Any] = []
        self._depth_reached = 1
        self._others: set[str] = set()
        """The names of the elements that were passed over at the depth reached."""
        self._has_other_records = False
        """One of those repeats or has fields, as a record would, and is not known to describe the document."""
        self._is_feed = [step.rpartition(":")[2] for step in self._steps] in _FEEDS
        self._is_metadata = (_ABOUT_THE_FEED if self._is_feed else _ABOUT_THE_DOCUMENT).fullmatch
        self._elsewhere: str | None = None
        """A pointer to an element that has the name of the records."""
        if not (self._steps and self._is_step(root, 0)):
            problem = f"has nothing at the pointer {options.pointer}" if self._steps else "needs a pointer"
            example = f"/{self._name(root)}/{self._steps[-1] if self._steps else 'item'}"
            raise FileError(f"{path} {problem}. Give the path from its root element to a record, such as {example}.")

    def take(self, parent: Element, depth: int, has_ended: bool) -> bool:
        """Takes what has ended within an element at the pointer's first `depth` steps. Says whether anything had."""
        if depth == len(self._steps):
            if has_ended:
                self.records.append(self._values.of(parent, MAX_NESTING))
            return has_ended
        children = list(parent)
        last = children.pop() if children and not has_ended else None
        for child in children:
            if self._follows(child, depth, has_ended=True):
                self.take(child, depth + 1, has_ended=True)
        count, child = len(children), None
        children.clear()  # An element is freed at once only if Python holds no reference to it.
        del parent[:count]
        if last is None:
            return count > 0
        is_wanted = self._follows(last, depth, has_ended=False)
        return (self.take(last, depth + 1, has_ended=False) if is_wanted else _prune(last)) or count > 0

    def check_pointer(self) -> None:
        """A feed without records is empty, unless something in it suggests that the pointer is wrong."""
        if self._depth_reached == len(self._steps):
            return
        pointer, hint = "/".join(["", *self._steps]), did_you_mean(self._steps[self._depth_reached], self._others)
        if self._elsewhere:
            hint = f"Did you mean {self._elsewhere}?"
        lacks_parent = self._depth_reached < len(self._steps) - 1 and self._others
        is_misspelt = hint.endswith("?") and not self._is_feed
        if self._elsewhere or lacks_parent or is_misspelt or self._has_other_records:
            raise FileError(f"{self._path} has nothing at the pointer {pointer}. {hint}".strip())

    def _follows(self, element: Element, depth: int, has_ended: bool) -> bool:
        """Whether the pointer leads through an element. Until a record is found, the others are noted."""
        if is_step := self._is_step(element, depth):
            if depth == self._depth_reached:
                self._depth_reached += 1
                self._others.clear()
                self._has_other_records = False
        elif self._depth_reached < len(self._steps):
            if has_ended and depth == self._depth_reached and len(self._others) < _MOST_NAMES:
                name, has_fields = self._name(element), len(element) or (element.keys() and not element.text)
                self._has_other_records |= bool(has_fields or name in self._others) and not self._is_metadata(name)
                self._others.add(name)
            wanted = self._steps[-1].rpartition(":")[2]
            if not self._elsewhere and wanted and (found := next(element.iter(f"{{*}}{wanted}"), None)) is not None:
                self._elsewhere = "".join(f"/{self._name(each)}" for each in [found, *found.iterancestors()][::-1])
        return is_step

    def _is_step(self, element: Element, depth: int) -> bool:
        name, step = self._values.names.get(element.tag) or self._name(element), self._steps[depth]
        return name == step or name.partition(":")[2] == step


def _prune(element: Element) -> bool:
    """Removes what has ended within an open element that holds no records. Says whether anything had."""
    pruned = False
    while count := len(element):
        del element[:-1]
        element, pruned = element[0], pruned or count > 1
    return pruned
