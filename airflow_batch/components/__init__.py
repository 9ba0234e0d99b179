"""The kinds of stage, one to a file, and what another package needs to add its own."""

from airflow_batch.components.acknowledging import Consumer, Delivery, Message, MessageSource
from airflow_batch.components.base import (
    UNCHANGED,
    Call,
    Component,
    DefaultsToCurrent,
    Duration,
    Expression,
    Items,
    Placement,
    Report,
    StageContext,
    Traits,
    Verbatim,
)

__all__ = [
    "UNCHANGED",
    "Call",
    "Component",
    "Consumer",
    "DefaultsToCurrent",
    "Delivery",
    "Duration",
    "Expression",
    "Items",
    "Message",
    "MessageSource",
    "Placement",
    "Report",
    "StageContext",
    "Traits",
    "Verbatim",
]
