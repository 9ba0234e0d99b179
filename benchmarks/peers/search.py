"""Finding a record as a short script would."""

from pathlib import Path


def index_of_text(path: str, text: str) -> int:
    """Of the last line that holds the text, in any letter case."""
    text = text.lower()
    with Path(path).open(encoding="utf-8") as lines:
        return max(index for index, line in enumerate(lines) if text in line.lower())
