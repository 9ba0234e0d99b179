import json
import subprocess
import sys

import pytest

from airflow_batch.engine.state.locks import LEASE_SECONDS, LockedError, is_locked, locked
from airflow_batch.store import open_store


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_lock_has_one_holder(is_remote, tmp_path, request):
    store = open_store(request.getfixturevalue("s3").url("work") if is_remote else str(tmp_path), create=True)
    with locked(store, "a/lock"):
        assert (is_locked(store, "a/lock"), is_locked(store, "a/other")) == (True, False)
        with pytest.raises(LockedError), locked(store, "a/lock", wait=0):
            pass
    assert (is_locked(store, "a/lock"), store.sizes("a")) == (False, {})


def test_a_lease_ends_with_its_process_or_with_its_silence(s3):
    store = open_store(s3.url("work"), create=True)
    with locked(store, "lock"):
        lease = json.loads(store.get(f"lock/{store.names('lock')[0]}"))
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        pass
    for changes, is_held in [
        ({"machine": "another", "pid": dead.pid}, True),
        ({"pid": dead.pid}, False),
        ({"machine": "another", "at": lease["at"] - LEASE_SECONDS}, False),
    ]:
        store.save("lock/other.json", lease | changes)
        assert is_locked(store, "lock") == is_held
