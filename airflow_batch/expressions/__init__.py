"""The one language of templates, expressions and conditions: JMESPath, extended, and compiled to Python.

Text is parsed into a `Tree`, which `bind` supplies with the stage's roots (its scope). The bound tree is then
evaluated by itself, or written by a `Program` into a generated loop.
"""

from airflow_batch.expressions.binding import bind
from airflow_batch.expressions.errors import (
    ArityError,
    ExpressionError,
    ExpressionLimitError,
    ExpressionSyntaxError,
    InvalidTypeError,
    InvalidValueError,
    MissingPathError,
    UnknownFunctionError,
)
from airflow_batch.expressions.functions import FUNCTIONS
from airflow_batch.expressions.functions.patterns import with_time_limit
from airflow_batch.expressions.mistakes import require_key
from airflow_batch.expressions.operators import is_true
from airflow_batch.expressions.parsing import has_template, parse_condition, parse_expression, parse_template
from airflow_batch.expressions.program import Program, compile_expression, evaluate, search
from airflow_batch.expressions.pushdown import fold_pushdowns, list_pushdown
from airflow_batch.expressions.references import references
from airflow_batch.expressions.source import Formula
from airflow_batch.expressions.tables import check_columns, list_columns, row, row_columns
from airflow_batch.expressions.tree import Tree, apply, is_constant, literal, quote, struct, variable, variables_in

__all__ = [
    "FUNCTIONS",
    "ArityError",
    "ExpressionError",
    "ExpressionLimitError",
    "ExpressionSyntaxError",
    "Formula",
    "InvalidTypeError",
    "InvalidValueError",
    "MissingPathError",
    "Program",
    "Tree",
    "UnknownFunctionError",
    "apply",
    "bind",
    "check_columns",
    "compile_expression",
    "evaluate",
    "fold_pushdowns",
    "has_template",
    "is_constant",
    "is_true",
    "list_columns",
    "list_pushdown",
    "literal",
    "parse_condition",
    "parse_expression",
    "parse_template",
    "quote",
    "references",
    "require_key",
    "row",
    "row_columns",
    "search",
    "struct",
    "variable",
    "variables_in",
    "with_time_limit",
]
