"""A run's secret inputs, which the work store holds only encrypted.

The key is Airflow's Fernet key. Without one, Airflow's tasks take the secrets from the run's conf and store none, and
the command line keeps a key of its own in a file beside Airflow's configuration.
"""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, Any

from airflow_batch.engine.state.manifest import Manifest, SealedInput
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import Pipeline
from airflow_batch.pipeline.inputs import with_defaults
from airflow_batch.pipeline.secret_places import secret_places, value_at, with_value_at
from airflow_batch.services.masking import conceal, texts_in
from airflow_batch.services.secrets import MASK
from airflow_batch.settings import airflow_home, airflow_option
from airflow_batch.values import decode, encode

if TYPE_CHECKING:
    from cryptography.fernet import MultiFernet

KEY_FILE = "batch-secrets.key"

_offered: dict[str, dict[str, Any]] = {}
"""The inputs that this process has been given anew, by run id."""


class SecretInputError(BatchError):
    """A run's secret inputs cannot be encrypted or decrypted."""


def offer_input(run_id: str, pipeline: Pipeline, given: dict[str, Any]) -> list[str]:
    """Gives a run's input again, for want of a key. Returns the secrets' texts, which are masked from now on."""
    schema = pipeline.spec.input or {}
    whole = _offered[run_id] = with_defaults(schema, given, schema)
    conceal(secrets := [value_at(whole, place) for place in secret_places(schema, whole)])
    return list(texts_in(secrets))


def seal(manifest: Manifest, pipeline: Pipeline, whole: dict[str, Any]) -> dict[str, Any]:
    """Moves the input's secrets into the manifest, and returns the rest. What once was a secret stays one."""
    earlier = manifest.secret_input.places if manifest.secret_input else []
    places = sorted({*earlier, *secret_places(pipeline.spec.input, whole)}, key=repr)
    places = [place for place in places if not any(place[:length] in places for length in range(1, len(place)))]
    if not places:
        return whole
    conceal(secrets := [value_at(whole, place) for place in places])
    if places != earlier:
        cipher = _cipher(creates_key=manifest.run_id not in _offered)
        manifest.secret_input = SealedInput(places, cipher.encrypt(encode(secrets)).decode() if cipher else None)
    for place in places:
        whole = with_value_at(whole, place, MASK)
    return whole


def unsealed(manifest: Manifest, public: dict[str, Any]) -> dict[str, Any]:
    if (sealed := manifest.secret_input) is None:
        return public
    conceal(secrets := _secrets(manifest.run_id, sealed))
    for place, secret in zip(sealed.places, secrets, strict=True):
        public = with_value_at(public, place, secret)
    return public


def _secrets(run_id: str, sealed: SealedInput) -> list[Any]:
    from cryptography.fernet import InvalidToken

    if sealed.token and (cipher := _cipher(creates_key=False)):
        with suppress(InvalidToken):
            return list(decode(cipher.decrypt(sealed.token)))
    with suppress(LookupError, TypeError):
        return [value_at(_offered[run_id], place) for place in sealed.places]
    raise SecretInputError(
        f"The secret inputs of run {run_id!r} cannot be read here, as neither [core] fernet_key nor "
        f"{airflow_home() / KEY_FILE} holds their key. Give the same input again: run FILE --run-id ID --input INPUT. "
        "See docs/format.md."
    )


def _cipher(*, creates_key: bool) -> "MultiFernet | None":
    """It encrypts with the first key that there is, and decrypts with any."""
    from cryptography.fernet import Fernet, MultiFernet

    keys = [key for key in (airflow_option("core", "fernet_key") or "").split(",") if key.strip()]
    path = airflow_home() / KEY_FILE
    try:
        if creates_key and not keys and not path.exists():
            _write_once(path, Fernet.generate_key())
        keys += [path.read_text()] if os.access(path, os.R_OK) else []
        return MultiFernet([Fernet(key.strip()) for key in keys]) if keys else None
    except OSError as error:
        raise SecretInputError(
            f"Secret inputs need a key, and {path} cannot be written: {error.strerror}. Set [core] fernet_key."
        ) from None
    except ValueError as error:
        raise SecretInputError(f"[core] fernet_key, or {path}, holds no valid key: {error}") from None


def _write_once(path: Path, key: bytes) -> None:
    """For its owner alone. If two runs start at once, both end up with the key that got there first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=path.parent, buffering=0) as draft, suppress(FileExistsError):
        draft.write(key)
        os.fsync(draft.fileno())
        os.link(draft.name, path)
