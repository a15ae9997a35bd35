"""What both back ends work out about a batch's rows."""

from collections.abc import Sequence

from budwood.backends.interface import PAGE_TOKENS, PagedChunk, PageKind


def row_places(chunks: Sequence[PagedChunk], kind: PageKind = PageKind.FULL) -> tuple[list[int], list[int]]:
    """Each row's position in its sequence, and the page that takes its key and value."""
    positions: list[int] = []
    pages: list[int] = []
    for chunk in chunks:
        own_positions = range(chunk.first_position, chunk.end_position)
        own_pages = chunk.cache.pages(kind)
        positions += own_positions
        pages += [own_pages[position // PAGE_TOKENS] for position in own_positions]
    return positions, pages


def scored_sources(chunks: Sequence[PagedChunk]) -> list[int]:
    """Each scored row's number among all rows."""
    sources: list[int] = []
    end_row = 0
    for chunk in chunks:
        end_row += chunk.row_count
        sources += range(end_row - chunk.scored_rows, end_row)
    return sources


def scored_ends(chunks: Sequence[PagedChunk]) -> list[PagedChunk]:
    """The chunks, cut down to their scored rows."""
    return [
        chunk._replace(tokens=chunk.tokens[-chunk.scored_rows :], first_position=chunk.end_position - chunk.scored_rows)
        for chunk in chunks
        if chunk.scored_rows
    ]
