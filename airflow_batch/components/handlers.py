"""Finds users' Python code, and keeps it from changing values that it does not own."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from hashlib import sha256
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import msgspec

from airflow_batch.connections import import_airflow
from airflow_batch.errors import BatchError, did_you_mean
from airflow_batch.values import FLOAT_DECODER, Encoder, LazyList, Number, exact_number

NAME = re.compile(r"^[\w.]+:[\w.]+$")
_LARGE_BYTES = 16 * 1024


class HandlerError(BatchError):
    """A `"module:name"` cannot be found or used."""


@contextmanager
def not_exiting() -> Iterator[None]:
    """Code that was written as a script would otherwise end the task, perhaps with the status of a success."""
    try:
        yield
    except SystemExit as error:
        raise HandlerError(f"The Python code called sys.exit({error.code!r}).") from error


def import_named(target: Any, folder: Path) -> Any:
    """What `"module:name"` names, looking in `folder` first. Anything but text is the thing itself."""
    if not isinstance(target, str):
        return target
    module_name, _, name = target.partition(":")
    if module_name.startswith("airflow."):
        import_airflow()
    try:
        with not_exiting():
            module = _import_beside(module_name, str(folder))
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise HandlerError(f"There is no module {module_name!r}, neither installed nor in {folder}.") from None
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        known = [each for each, value in vars(module).items() if callable(value) and not each.startswith("_")]
        raise HandlerError(f"Module {module_name!r} has no {name!r}. {did_you_mean(name, known)}") from None


def _import_beside(name: str, folder: str) -> ModuleType:
    top = name.partition(".")[0]
    beside, loaded = PathFinder.find_spec(top, [folder]), sys.modules.get(top)
    if beside and beside.origin and loaded and getattr(loaded, "__file__", None) != beside.origin:
        # The name is taken, by another folder's `handlers` or by the standard library's `email`.
        alias = f"_beside_{sha256(folder.encode()).hexdigest()[:12]}"
        package = sys.modules.setdefault(alias, ModuleType(alias))
        package.__path__ = [folder]
        return import_module(f"{alias}.{name}")
    if beside and sys.path[0] != folder:
        sys.path.insert(0, folder)
    return import_module(name)


def _whole(items: LazyList) -> list[Any]:
    return items.held("A Python function's argument", "Call the function from a foreach, with `bulk` if need be")


_encode = Encoder(_whole).encode_value
_decode = FLOAT_DECODER.decode

Rounded = list[dict[int, tuple[float, Number]]]
"""For each argument that has long numbers, the floats that stand in for them, by `id`, each with its number."""


class PrivateCopies:
    """A large argument that comes with every record, such as a lookup table, is made read-only instead of copied.

    A copy has a float for each long number, since Python cannot calculate with a `Decimal` and a float together. One
    that a handler only passes along gets its digits back from `restored`.
    """

    def __init__(self) -> None:
        self._large: dict[str, tuple[Any, Any, Rounded]] = {}

    @staticmethod
    def of(value: Any, rounded: Rounded | None = None) -> Any:
        json, is_short = _encode(value)
        return _decode(json) if is_short else _with_floats(json, [] if rounded is None else rounded)

    def of_keywords(self, arguments: dict[str, Any], rounded: Rounded) -> dict[str, Any]:
        return {name: self._keyword(name, value, rounded) for name, value in arguments.items()}

    def _keyword(self, name: str, value: Any, rounded: Rounded) -> Any:
        original, copy, own = self._large.get(name, (None, None, []))
        if value is not original or copy is None:
            own = []
            text, is_short = _encode(value)
            copy = _decode(text) if is_short else _with_floats(text, own)
            if len(text) > _LARGE_BYTES:
                self._large[name] = (value, _read_only(copy) if value is original else None, own)
        rounded += own
        return copy


def _with_floats(json: bytes, rounded: Rounded) -> Any:
    stand_ins: dict[int, tuple[float, Number]] = {}

    def stand_in(text: str) -> float:
        nearest = float(text)
        if type(number := exact_number(text)) is not float:
            stand_ins[id(nearest)] = (nearest, number)
        return nearest

    rounded.append(stand_ins)
    return msgspec.json.Decoder(float_hook=stand_in).decode(json)


def restored(value: Any, rounded: Rounded) -> Any:
    """A plain JSON value, with the long numbers in the place of the very floats that stood in for them."""
    if type(value) is dict:
        return {key: restored(member, rounded) for key, member in value.items()}
    if type(value) is list:
        return [restored(member, rounded) for member in value]
    for stand_ins in rounded if type(value) is float else ():
        if id(value) in stand_ins:
            return stand_ins[id(value)][1]
    return value


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("This large argument is shared by all records, so it is read-only. Change a copy.deepcopy of it.")


class _Shared:
    __setitem__ = __delitem__ = __ior__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = popitem = remove = reverse = setdefault = sort = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return msgspec.json.decode, (_encode(self)[0],)


_SharedDict, _SharedList = type("dict", (_Shared, dict), {}), type("list", (_Shared, list), {})


def _read_only(value: Any) -> Any:
    if isinstance(value, dict):
        return _SharedDict({key: _read_only(member) for key, member in value.items()})
    return _SharedList(map(_read_only, value)) if isinstance(value, list) else value
