"""Sorting, de-duplicating, joining and grouping lists that may be far larger than memory."""
