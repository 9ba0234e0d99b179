"""Which services have answered in earlier runs. If one of those is silent, its address is not the cause."""

import re
from contextlib import suppress
from hashlib import sha256
from itertools import takewhile
from typing import Any

from airflow_batch.connections import connection
from airflow_batch.engine.scope import Scope
from airflow_batch.errors import BatchError
from airflow_batch.expressions import Tree, references
from airflow_batch.pipeline.model import Stage
from airflow_batch.store import Store
from airflow_batch.values import encode, to_text

_ORIGIN = re.compile(r"\w+://[^/?#]+")


class Contacts:
    """Notes in the work store which services of one loop's stages have ever answered.

    Make it on the main thread, as it may ask Airflow for connections.
    """

    def __init__(self, store: Store, pipeline: str, loop: Stage, scope: Scope) -> None:
        self._store = store
        self._keys = {
            stage.id: f"reached/{sha256(encode(_address(stage, scope) or _stand_in(pipeline, stage))).hexdigest()[:24]}"
            for stage in loop.family()
            if stage.traits.waits
        }

    def has_reached(self, stage: Stage) -> bool:
        return stage.id in self._keys and self._store.get(self._keys[stage.id]) is not None

    def note_success(self) -> None:
        """A record has gone through the loop, so its services have answered."""
        for key in set(self._keys.values()):
            self._store.put(key, b"")


def _address(stage: Stage, scope: Scope) -> Any:
    """Where a stage's calls go, if its connection or the start of its URL tells. The login is no part of that."""
    with suppress(BatchError):  # The stage itself reports a connection or a template that is wrong.
        if (conn_id := stage.trees.get("conn_id")) and _is_known(conn_id) and (name := scope.evaluate(conn_id)):
            found = connection(to_text(name))
            return [found.conn_type, found.host, found.port, found.schema]
        if url := stage.trees.get("url"):
            start = "".join(to_text(scope.evaluate(piece)) for piece in takewhile(_is_known, url.children))
            return (origin := _ORIGIN.match(start)) and origin[0]
    return None


def _stand_in(pipeline: str, stage: Stage) -> list[str]:
    """Names a service whose address is unknown, such as a handler's, by its config, which any edit changes."""
    return [pipeline, stage.id, repr(stage.spec.config)]


def _is_known(tree: Tree) -> bool:
    return all(path[:1] in (("input",), ("var",)) for path in references(tree))
