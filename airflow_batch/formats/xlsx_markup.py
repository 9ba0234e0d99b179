"""What a sheet's own XML tells and the library does not: formulas without a result, and numbers shown with zeros."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lxml import etree
from xlsxwriter.utility import xl_cell_to_rowcol

from airflow_batch.settings import MB

_CELL = rb"""<(?:\w+:)?c\s(?=[^<>]*?\br=["']([A-Z]{1,3}\d{1,7})["'])"""
_FORMULA_TAG = re.compile(rb"f(?<=[<:]f)[\s/>]")  # A search is far quicker if it starts with a fixed byte.
_FORMULA_CELL = re.compile(
    _CELL + rb"([^<>]*+)>\s*<(?:\w+:)?f\b[^<>]*+>(?:[^<]*+</(?:\w+:)?f>)?\s*(<(?:\w+:)?v\b[^<>]*+>([^<]*+))?"
)
_LITERAL = re.compile(r'\\(.)|"([^"]*)"')


@dataclass(frozen=True)
class Padding:
    """A number format such as 00000 or 000-00-0000, as zip codes and other identifiers have."""

    pattern: str

    def shown(self, cell: Any) -> Any:
        if type(cell) not in (int, float) or cell < 0 or cell != int(cell):
            return cell
        places = self.pattern.count("0")
        digits = f"{int(cell):0{places}}"
        first = len(digits) - places + 1
        return self.pattern.replace("0", "{}").format(digits[:first], *digits[first:])


@dataclass
class Markup:
    """Each is by the number of a row, and counts columns from 0."""

    uncalculated: dict[int, list[int]] = field(default_factory=dict)
    padded: dict[int, list[tuple[int, Padding]]] = field(default_factory=dict)


def read_markup(archive: zipfile.ZipFile, sheet_name: str, wants_padding: bool) -> Markup:
    markup = Markup()
    book_name = next((name for kind, name in _related(archive, "").values() if kind == "officeDocument"), "")
    book, parts = _parsed(archive, book_name), _related(archive, book_name)
    sheet: Any = next((each for each in book.iter("{*}sheet") if each.get("name") == sheet_name), {})
    part = next((parts[value][1] for key, value in sheet.items() if key.endswith("}id") and value in parts), None)
    if part not in archive.namelist():
        return markup
    styles = next((name for kind, name in parts.values() if kind == "styles"), "")
    paddings = _paddings(_parsed(archive, styles)) if wants_padding else {}
    padded_cell = re.compile(_CELL + rb"""[^<>]*?\bs=["'](%b)["']""" % b"|".join(paddings))
    # XlsxWriter stores 0 for every formula, and asks the spreadsheet to calculate them all.
    are_stand_ins = any(each.get("fullCalcOnLoad") in ("1", "true") for each in book.iter("{*}calcPr"))
    missing, zeros = [], []
    for xml in _whole_rows(archive, part):
        for place, attributes, result, value in _FORMULA_CELL.findall(xml) if _FORMULA_TAG.search(xml) else ():
            is_text = re.search(rb"""\bt=["'](?:inlineStr%b)""" % (b"|str" if result else b""), attributes)
            if not (value.strip() or is_text):
                missing.append(place)
            elif are_stand_ins := are_stand_ins and value == b"0":
                zeros.append(place)
        for place, style in padded_cell.findall(xml) if paddings else ():
            row, column = xl_cell_to_rowcol(place.decode())
            markup.padded.setdefault(row + 1, []).append((column, paddings[style]))
    for place in missing + zeros if are_stand_ins else missing:
        row, column = xl_cell_to_rowcol(place.decode())
        markup.uncalculated.setdefault(row + 1, []).append(column)
    return markup


def _parsed(archive: zipfile.ZipFile, name: str) -> Any:
    """A part's root element, which is empty if the workbook lacks that part."""
    content = archive.read(name) if name in archive.namelist() else b"<none/>"
    return etree.fromstring(content, etree.XMLParser(resolve_entities=False))


def _related(archive: zipfile.ZipFile, name: str) -> dict[str, tuple[str, str]]:
    """The kind and the name of each part to which a part refers, by the id of the reference."""
    folder, base = posixpath.split(name)
    return {
        each.get("Id"): (
            posixpath.basename(each.get("Type", "")),
            posixpath.normpath(posixpath.join(folder, each.get("Target", ""))).lstrip("/"),
        )
        for each in _parsed(archive, posixpath.join(folder, "_rels", f"{base}.rels")).iter("{*}Relationship")
    }


def _paddings(styles: Any) -> dict[bytes, Padding]:
    """The padding of each cell style that has one, by its index."""
    patterns = {
        each.get("numFmtId"): _LITERAL.sub(lambda found: found[1] or found[2], each.get("formatCode", ""))
        for each in styles.iterfind("{*}numFmts/{*}numFmt")
    }
    return {
        b"%d" % index: Padding(pattern)
        for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        if re.fullmatch(r"0[0 -]*0", pattern := patterns.get(style.get("numFmtId"), ""))
    }


def _whole_rows(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    held: list[bytes] = []
    with archive.open(name) as xml:
        while block := xml.read(MB):
            if (end := block.rfind(b"row>")) >= 0:
                yield b"".join([*held, block[:end]])
                held.clear()
            held.append(block[max(end, 0) :])
    yield b"".join(held)
