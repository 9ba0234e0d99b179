"""What a model's fields mean, from the docstrings below them.

Pydantic can read these itself, but does so whenever a model is defined, which would slow the start of every task.
"""

import ast
import inspect
from functools import cache
from itertools import pairwise

from pydantic import BaseModel

from airflow_batch.pipeline.shapes import fields_of


def descriptions(model: type[BaseModel]) -> dict[str, str]:
    """By the keys that a pipeline uses. A field's own `description` comes first."""
    owners = [each for each in reversed(model.__mro__) if issubclass(each, BaseModel) and each is not BaseModel]
    docstrings = {name: text for owner in owners for name, text in _docstrings(owner).items()}
    names = zip(fields_of(model), model.model_fields.items(), strict=True)
    return {key: text for key, (name, field) in names if (text := field.description or docstrings.get(name))}


@cache
def _docstrings(model: type[BaseModel]) -> dict[str, str]:
    try:
        source = inspect.getsource(model)
    except (OSError, TypeError):  # It was made at run time, or installed without its source.
        return {}
    # A class within a function is indented, which Python allows only in a block.
    module = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    definition = next(node for node in ast.walk(module) if isinstance(node, ast.ClassDef))
    found = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = inspect.cleandoc(text)
    return found
