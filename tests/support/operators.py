"""Stages that run operators."""

from tests.support.running import handlers, stage

BASH = "airflow.providers.standard.operators.bash:BashOperator"
SQL = "airflow.providers.common.sql.operators.sql:SQLExecuteQueryOperator"
HTTP = "airflow.providers.http.operators.http:HttpOperator"
S3_COPY = "airflow.providers.amazon.aws.operators.s3:S3CopyObjectOperator"
S3_KEY = "airflow.providers.amazon.aws.sensors.s3:S3KeySensor"
S3_HOOK = "airflow.providers.amazon.aws.hooks.s3:S3Hook"
SFTP = "airflow.providers.sftp.operators.sftp:SFTPOperator"
TRIGGER = "airflow.providers.standard.operators.trigger_dagrun:TriggerDagRunOperator"
ITEM = "{{ context.item }}"


def operator(target, args=None, id="op", **keys):
    """The `target` is a class's name, or a class of the test's own."""
    if not isinstance(target, str):
        setattr(handlers, id, target)
        target = f"tests.support.running:handlers.{id}"
    return stage(id, "operator", {"class": target, "args": args or {}}, **keys)


def method(target, name, init, args, id="call", **keys):
    return stage(id, "python", {"callable": target, "method": name, "init": init, "args": args}, **keys)
