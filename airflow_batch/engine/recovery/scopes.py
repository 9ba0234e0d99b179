"""Keeps runs with different inputs from sharing a watermark or a memory by mistake."""

from collections.abc import Iterable

from airflow_batch.engine.run import Run, inputs_read_by
from airflow_batch.engine.state.watermarks import Owner
from airflow_batch.errors import BatchError
from airflow_batch.expressions import Tree


class ScopeError(BatchError):
    """A run would share a watermark or a memory with runs that had another input."""


def owner_of(run: Run, scope: str | None) -> Owner:
    return Owner(scope, run.manifest.input_digests if run.manifest.format > 1 else None)


def differing_inputs(run: Run, owner: Owner | None, trees: Iterable[Tree | None]) -> list[str]:
    """Of the inputs that these trees read, those in which the run differs from the owner's."""
    if owner is None or owner.inputs is None:
        return []
    now, before = run.manifest.input_digests, owner.inputs
    return sorted(name for name in inputs_read_by(trees, {*now, *before}) if now.get(name) != before.get(name))


def inherits_unscoped(run: Run, owner: Owner | None, scope: str, scope_tree: Tree) -> bool:
    """Whether what the pipeline had before it had a scope belongs to this run's value of it."""
    if owner and owner.scope is not None:
        return owner.scope == scope
    return not differing_inputs(run, owner, [scope_tree])


def check_same_inputs(run: Run, owner: Owner | None, trees: Iterable[Tree | None], what: str, setting: str) -> None:
    if names := differing_inputs(run, owner, trees):
        template = "/".join(f"{{{{ input.{name} }}}}" for name in names)
        raise ScopeError(
            f"This run differs in the input {', '.join(map(repr, names))} from the last one that changed {what}, so "
            f'sharing that could skip records. Set {setting} to "{template}" to keep one for each value, or to a '
            'constant such as "all" to share one.'
        )
