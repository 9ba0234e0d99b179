"""Other tools' ways to have a language model classify tickets. Each runs in an environment of its own.

`python chat.py TOOL SOURCE URL IN_FLIGHT` prints the count of tickets about billing, and the seconds that the work took
once the tool had been imported.
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

MODEL, INSTRUCTION = "gpt-4o-mini", "Classify the support ticket."


class Answer(BaseModel):
    topic: str = Field(json_schema_extra={"enum": ["billing", "shipping", "other"]})  # Daft has no type for a Literal.
    urgent: bool


def curator() -> Callable[[str, str, int], list[str]]:
    library = import_module("bespokelabs.curator")

    def prompt(self: object, ticket: dict[str, Any]) -> list[dict[str, str]]:
        return [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": ticket["text"]}]

    def parse(self: object, ticket: dict[str, Any], answer: Answer) -> dict[str, Any]:
        return {**ticket, **answer.model_dump()}

    def classify(source: str, url: str, in_flight: int) -> list[str]:
        kind = type("Classifier", (library.LLM,), {"prompt": prompt, "parse": parse, "response_format": Answer})
        limits = {
            "max_concurrent_requests": in_flight,
            "max_requests_per_minute": 10**8,
            "max_tokens_per_minute": 10**12,
        }
        model = kind(MODEL, backend="openai", backend_params={"base_url": f"{url}/v1", "api_key": "key", **limits})
        tickets = [json.loads(line) for line in Path(source).read_text().splitlines()]
        return list(model(tickets).dataset["topic"])

    return classify


def daft() -> Callable[[str, str, int], list[str]]:
    library, functions = import_module("daft"), import_module("daft.functions")
    import_module("openai")

    def classify(source: str, url: str, in_flight: int) -> list[str]:
        library.set_provider("openai", base_url=f"{url}/v1", api_key="key")
        # Daft sends all of a batch's rows at once, and `concurrency` counts batches.
        options = {
            "system_message": INSTRUCTION,
            "model": MODEL,
            "use_chat_completions": True,
            "concurrency": in_flight,
        }
        answer = functions.prompt(library.col("text"), return_format=Answer, **options)
        tickets = library.read_json(source).into_batches(1)
        return [each["topic"] for each in tickets.select(answer.alias("it")).to_pydict()["it"]]

    return classify


if __name__ == "__main__":
    tool, source, url, in_flight = sys.argv[1:]
    with redirect_stdout(sys.stderr):
        classify = {"curator": curator, "daft": daft}[tool]()
        started = time.perf_counter()
        topics = classify(source, url, int(in_flight))
    print(json.dumps({"seconds": time.perf_counter() - started, "answer": topics.count("billing")}))
