"""SQL databases: connections through Airflow's hooks, queries, and loads into tables."""
