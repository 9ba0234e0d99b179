"""Matches a list of any length with earlier work on it, in DuckDB."""
