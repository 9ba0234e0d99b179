"""Finds runs and their records, for the Batch pages and for the commands `show`, `runs` and `history`.

It reads the work store alone, as far as that is committed, so it works while a run is going and runs no user's code.
"""
