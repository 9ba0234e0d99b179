"""Reads a plan's key files, which hold each record's `idx` and the digest of its `key`."""

from airflow_batch.store import Store


def sightings_in(store: Store, file: str, digests: list[str]) -> list[tuple[str, int]]:
    """The digests that one key file has, each with its index. The file is gone if its run has just been cleaned."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    wanted, found = pa.array(map(bytes.fromhex, digests), pa.binary(16)), list[tuple[str, int]]()
    if source := store.open(file):
        with store.guard(), source:
            for batch in pq.ParquetFile(source).iter_batches(columns=["idx", "key"]):
                keys = getattr(batch["key"], "storage", batch["key"])
                hits = pc.is_in(keys, wanted)
                pairs = zip(keys.filter(hits).to_pylist(), batch["idx"].filter(hits).to_pylist(), strict=True)
                found += ((key.hex(), int(index)) for key, index in pairs)
    return found
