"""What is refused before any record runs: operators that need a task of their own, and mistakes in arguments."""

import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from airflow.sdk import DAG, BaseOperator, XComArg

from airflow_batch.errors import BatchError, did_you_mean
from airflow_batch.expressions import has_template, parse_template, references
from airflow_batch.services.operators.arguments import keywords_for, parameters_of

_REFUSED = {
    "SkipMixin": "it chooses which tasks of its DAG run. Give stages a `when`, or use a `filter` stage",
    "HITLOperator": "Airflow keeps one request to a person for each task. Use an `approval` stage",
    "ExternalTaskMarker": "it only marks its own task in a DAG",
    "DecoratedOperator": "it belongs to a decorated function. Call that function from a `python` stage",
    "_BasePythonVirtualenvOperator": "it hands its own task to another Python. Use a `python` stage",
    "BatchOperator": "it is a task of this package. Use the component that it stands for",
}
"""By the name of a base class, so that no provider is imported for the check."""
_NEED_AIRFLOW = {"TriggerDagRunOperator", "ExternalTaskSensor"}

_LANGUAGES = {"bash", "powershell", "sql", "hql", "tsql", "mysql", "postgresql"}
"""The renderers by which a class says that a field is code. Those for Python and JSON are used for data as well."""
CODE_ARGUMENTS = {
    *("bash_command", "transform_script", "code_block"),
    *("sql", "hql", "preoperator", "postoperator", "select_expression"),
    *("partition_clause", "paginated_sql_statement_clause"),
}
"""These are code in every class, though some classes do not say so."""
_PARTS_OF_SQL = {
    "table",
    "table_name",
    "columns",
    "checks",
    "column_mapping",
    "metrics_thresholds",
    "date_filter_column",
}
"""The operators of `common.sql` write these into their statements as they are."""
_FOR_DATA = ("env", "environment", "parameters")

_INSTEAD = {
    "retries": "the stage's `retry`",
    "retry_delay": "the stage's `retry`",
    "execution_timeout": "the stage's `timeout`",
    "max_active_tis_per_dag": "the loop's `max_parallel`",
}
_OF_A_TASK = set(inspect.signature(BaseOperator.__init__).parameters) - {"task_id", "do_xcom_push", "params", "kwargs"}


def problems_of(kind: Any, args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The mistakes in an `operator` stage, each as a key of its config and a message.

    The `args` are as written, with their templates.
    """
    if not (isinstance(kind, type) and issubclass(kind, BaseOperator)):
        yield "class", "This is not an operator's class. A `python` stage calls a function, or a hook's `method`."
    elif reason := next((_REFUSED[name] for name in _base_names(kind) if name in _REFUSED), None):
        yield "class", f"{kind.__name__} cannot run within another task, as {reason}. See docs/operators.md."
    else:
        yield from list(_argument_problems(kind, args)) or _construction_problems(kind, args)


def needs_airflow(kind: type[BaseOperator]) -> bool:
    """Whether it asks Airflow itself about DAG runs, which the command line cannot do."""
    return not _NEED_AIRFLOW.isdisjoint(_base_names(kind))


def reads_data(written: Any) -> bool:
    """Whether a value has a template that reads anything. `{{ '{{' }}` does not, as it only writes braces."""
    return has_template(written) and any(True for _ in references(parse_template(written)))


def template_in_code(parameters: Collection[str]) -> str:
    way = next((f"`{name}`" for name in _FOR_DATA if name in parameters), "another argument")
    return (
        f"This is run as code, so it takes no template: data could become a command. Pass the value in {way}. "
        "See docs/operators.md."
    )


def _base_names(kind: type) -> list[str]:
    return [base.__name__ for base in kind.__mro__]


def _argument_problems(kind: type[BaseOperator], args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    parameters = parameters_of(kind)
    code = CODE_ARGUMENTS | {
        name for name, language in kind.template_fields_renderers.items() if language in _LANGUAGES
    }
    if "BaseSQLOperator" in _base_names(kind):
        code |= _PARTS_OF_SQL
    for name, written in args.items():
        if name in code and reads_data(written):
            yield f"args.{name}", template_in_code(parameters)
        elif name in code and isinstance(written, str) and written.endswith((".sql", ".hql")) and " " not in written:
            yield f"args.{name}", "Airflow would load this file as a Jinja template. Write the statement here instead."
        elif any(XComArg.iter_xcom_references(written)):
            yield f"args.{name}", "Only `items` can come from another task. Put this value in each item."
        elif name in _OF_A_TASK and name not in parameters:
            instead = _INSTEAD.get(name, "the `airflow` key of the loop, or of a stage outside loops")
            yield f"args.{name}", f"This is a setting of a task, and the operator has none of its own. Use {instead}."


def _construction_problems(kind: type[BaseOperator], args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """What the class's constructors refuse. Only they know what they take, so the operator is built once."""
    templates = {name: written for name, written in args.items() if has_template(written)}
    try:
        keywords = keywords_for(kind, {name: value for name, value in args.items() if name not in templates})
    except BatchError as error:
        key, _, message = str(error).partition(": ")
        yield key, message
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            apart = DAG("check")  # Or it would join the DAG whose file is calling `over`.
            kind(**{**keywords, **templates, "task_id": "check"}, dag=apart, task_group=apart.task_group)
    except Exception as error:
        is_about_names = isinstance(error, TypeError) and str(error).startswith(("missing keyword", "Invalid argum"))
        known = {*parameters_of(kind), "task_id", "do_xcom_push", "params"}
        if is_about_names and (unknown := [name for name in args if name not in known]):
            for name in unknown:
                yield f"args.{name}", f"{kind.__name__} has no such argument. {did_you_mean(name, known)}".rstrip()
        elif is_about_names or not templates:  # Otherwise a template's text may be at fault, and its value be right.
            yield "args", f"{kind.__name__} does not take these arguments: {error}"
