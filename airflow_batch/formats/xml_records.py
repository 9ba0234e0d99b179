"""XML: each element at the pointer is a record.

The parser builds its tree a block at a time. After each block, the elements that have ended are read and removed, so
memory stays flat, and Python is not called for the events of each element.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from lxml import etree

from airflow_batch.errors import LimitError, did_you_mean
from airflow_batch.formats import text
from airflow_batch.formats.chunk import Chunk
from airflow_batch.formats.files import File, FileError
from airflow_batch.formats.options import Part, ReadOptions
from airflow_batch.values import MAX_NESTING, TOO_DEEP, encode_lines

Element = Any
_XML_NAMESPACE = "http://www.w3.org/XML/1998/namespace"
_MOST_NAMES = 1000


def plan(file: File, options: ReadOptions) -> list[tuple[int, Part]]:
    return [(file.size, {})]


def read(file: File, options: ReadOptions, part: Part) -> Iterator[Chunk]:
    try:
        yield from _chunks(file, options)
    except etree.XMLSyntaxError as error:
        raise FileError(f"{file.path} is cut off, or is not well-formed XML: {error.msg}.") from None


def _chunks(file: File, options: ReadOptions) -> Iterator[Chunk]:
    blocks = text.blocks(file, options.encoding)
    head, first_root = _start(file, blocks, options)
    harvest = _Harvest(file.path, options, first_root)
    parser, root, held = _parser(options, first_root.tag), None, 0
    for block in chain(head, blocks, [b""]):
        parser.feed(block) if block else parser.close()
        for _, element in parser.read_events():
            root = element if root is None else root
        _refuse_unknown_entities(parser, file.path)
        if root is not None and harvest.take(root, 1, has_ended=not block):
            held = 0
        elif (held := held + len(block)) > text.max_record_size():
            raise text.too_large(file.path, "The pointer may name an element that holds all the records. ")
        if records := harvest.records:
            harvest.records = []
            yield Chunk(len(records), encode_lines(records))
    harvest.check_pointer()


def _parser(options: ReadOptions, tag: str | None = None) -> Any:
    return etree.XMLPullParser(
        events=("start",),
        tag=tag,
        # By default the document declares its encoding. One that the stage names has been turned into UTF-8.
        encoding=None if text.is_utf8(options.encoding) else "utf-8",
        resolve_entities=False,
        load_dtd=False,
        no_network=True,
        remove_comments=True,
        remove_pis=True,
        collect_ids=False,
    )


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
                    raise _entity_error(file.path)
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


def _entity_error(place: str) -> FileError:
    return FileError(
        f"{place}: the XML has entities of its own. They are refused, since they can read other files and fill memory."
    )


class _Harvest:
    """Takes the records out of a tree that is still growing."""

    def __init__(self, path: str, options: ReadOptions, root: Element) -> None:
        self._path, self._lists = path, frozenset(options.lists or ())
        self._names: dict[str, str] = {}
        self._attributes: dict[str, str] = {}
        self._steps = (options.pointer or "").rstrip("/").split("/")[1:]
        self.records: list[Any] = []
        self._depth_reached = 1
        self._others: Counter[str] = Counter()
        """The names of the elements that were passed over at the depth reached."""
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
                self.records.append(self._value(parent, MAX_NESTING))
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
        if lacks_parent or hint.endswith("?") or max(self._others.values(), default=0) > 1:
            raise FileError(f"{self._path} has nothing at the pointer {pointer}. {hint}".strip())

    def _follows(self, element: Element, depth: int, has_ended: bool) -> bool:
        """Whether the pointer leads through an element. Until a record is found, the others are noted."""
        if is_step := self._is_step(element, depth):
            if depth == self._depth_reached:
                self._depth_reached += 1
                self._others.clear()
        elif self._depth_reached < len(self._steps):
            if has_ended and depth == self._depth_reached and len(self._others) < _MOST_NAMES:
                self._others[self._name(element)] += 1
            wanted = self._steps[-1].rpartition(":")[2]
            if not self._elsewhere and wanted and (found := next(element.iter(f"{{*}}{wanted}"), None)) is not None:
                self._elsewhere = "".join(f"/{self._name(each)}" for each in [found, *found.iterancestors()][::-1])
        return is_step

    def _is_step(self, element: Element, depth: int) -> bool:
        name, step = self._names.get(element.tag) or self._name(element), self._steps[depth]
        return name == step or name.partition(":")[2] == step

    def _name(self, element: Element) -> str:
        """The name as it is written, with its prefix."""
        if not isinstance(element.tag, str):
            raise _entity_error(f"{self._path}, line {element.sourceline}")
        local = element.tag.rpartition("}")[2]
        return self._names.setdefault(element.tag, f"{element.prefix}:{local}" if element.prefix else local)

    def _attribute(self, element: Element, key: str) -> str:
        namespace, _, local = key.removeprefix("{").rpartition("}")
        prefixes: Iterable[tuple[str | None, str]] = (element.nsmap | {"xml": _XML_NAMESPACE}).items()
        prefix = next((f"{prefix}:" for prefix, uri in prefixes if prefix and uri == namespace), "")
        return self._attributes.setdefault(key, f"@{prefix}{local}")

    def _value(self, element: Element, room: int) -> Any:
        if room <= 0:
            raise LimitError(f"{self._path}, line {element.sourceline}: a record {TOO_DEEP}.")
        names, lists, value = self._names, self._lists, {}
        for key, attribute in element.items():
            value[self._attributes.get(key) or self._attribute(element, key)] = attribute
        own_text = element.text or ""
        for child in element:
            name = names.get(child.tag) or self._name(child)
            if len(child) or child.keys():
                member = self._value(child, room - 2)  # It may add both a list and an object.
            else:
                member = ((member := child.text) and member.strip()) or None
            if name not in value:
                value[name] = [member] if name in lists else member
            elif type(earlier := value[name]) is list:
                earlier.append(member)
            else:
                value[name] = [earlier, member]
            if (tail := child.tail) and not tail.isspace():
                own_text += tail
        if not value:
            return own_text.strip() or None
        if own_text := own_text.strip():
            value["#text"] = own_text
        return value


def _prune(element: Element) -> bool:
    """Removes what has ended within an open element that holds no records. Says whether anything had."""
    pruned = False
    while count := len(element):
        del element[:-1]
        element, pruned = element[0], pruned or count > 1
    return pruned
