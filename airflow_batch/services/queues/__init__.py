"""The brokers that `read_queue` reads from, one to a file. Each goes through its Airflow provider's hook."""
