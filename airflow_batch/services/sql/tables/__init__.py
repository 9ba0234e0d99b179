"""Loads a list of records into a table, in one transaction.

load.py        The steps of a load.
schema.py      Finds the table's column for each key, and makes or widens what must be.
sender.py      Sends the rows, and finds those that the database refuses.
data.py        The records as blocks of columns, and the types that new columns need.
fitting.py     Converts values for a column, and refuses those that it would cut.
append_log.py  Keeps an append from adding a row twice in one run.
history.py     The mode scd2.
missing.py     Removes the rows whose keys are not among the records.
staging.py     The temporary tables in which rows are compared with the table's.
merging.py     An upsert by MERGE.
table.py       A table in any database. The other modules add one database's types, spellings and fast path each.
"""
