"""Lists of any length, kept in the work store as JSON Lines or, if they come from a table, as Arrow columns."""
