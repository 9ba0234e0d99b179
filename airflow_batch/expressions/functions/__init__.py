"""The functions of the language. Each is declared once, with its signature, its manual and its examples."""

from airflow_batch.expressions.functions import arrays, dates, general, numbers, objects, patterns, strings
from airflow_batch.expressions.functions.declaration import FUNCTIONS, Function

__all__ = ["FUNCTIONS", "Function", "arrays", "dates", "general", "numbers", "objects", "patterns", "strings"]
