"""The `docs` command, which prints the manual's pages where the package is installed."""

from pathlib import Path
from typing import Annotated

import typer

from airflow_batch.errors import did_you_mean


def docs(
    page: Annotated[str | None, typer.Argument(help="Such as guide or docs/memory.md. Default: list them all.")] = None,
) -> None:
    """Print a page of the manual, as Markdown."""
    folder = _folder()
    pages = {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.md"))}
    if page is None:
        for name, text in pages.items():
            typer.echo(f"{name:<14}{text.splitlines()[0].removeprefix('# ')}")
        typer.echo(f"\n`airflow-batch docs PAGE` prints one; start with `guide`. The files are in {folder}.")
        return
    # A name that is copied from a message may have a folder, an anchor and the sentence's full stop.
    name = Path(page.partition("#")[0].rstrip(".")).stem
    if name not in pages:
        typer.echo(f"The manual has no page {name!r}. {did_you_mean(name, pages)}".rstrip(), err=True)
        raise typer.Exit(2)
    typer.echo(pages[name], nl=False)


def _folder() -> Path:
    """A wheel has the pages within the package, and a clone has them beside it."""
    package = Path(__file__).parents[1]
    return inside if (inside := package / "docs").is_dir() else package.with_name("docs")
