"""HTML fragments that the page's sections share."""

from collections.abc import Iterable, Sequence


def render_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Cells are HTML, so the caller must escape user-provided text."""
    header = "".join(f"<th>{heading}</th>" for heading in headings)
    # A narrow window stacks each row's cells, and shows `data-label` in place of the header.
    body = "".join(
        "<tr>"
        + "".join(f'<td data-label="{label}">{cell}</td>' for label, cell in zip(headings, row, strict=True))
        + "</tr>"
        for row in rows
    )
    return f"<table><tr>{header}</tr>{body}</table>"


def render_with_note(text: str, note: str) -> str:
    """Return `text` with `note` in small print below it."""
    return f"{text}<small>{note}</small>"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
