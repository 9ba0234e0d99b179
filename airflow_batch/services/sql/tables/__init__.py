"""Loads a list of records into a table, in one transaction.

load.py        The steps of a load, and the search for the rows that the database refuses.
data.py        The records as blocks of columns, and the types that new columns need.
fitting.py     Converts values for a column, and refuses those that it would cut.
append_log.py  Keeps an append from adding a row twice in one run.
table.py       A table in any database. postgres.py, mysql.py and sqlite.py add each one's types and fast path.
"""
