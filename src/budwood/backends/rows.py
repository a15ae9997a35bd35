"""What both back ends work out about a batch's rows."""

from collections.abc import Sequence

from budwood.backends.interface import PAGE_TOKENS, PagedChunk


def row_places(chunks: Sequence[PagedChunk]) -> tuple[list[int], list[int]]:
    """Each row's position in its sequence, and the page that takes its key and value."""
    positions: list[int] = []
    pages: list[int] = []
    for chunk in chunks:
        own_positions = range(chunk.first_position, chunk.first_position + chunk.row_count)
        positions += own_positions
        pages += [chunk.cache.pages[position // PAGE_TOKENS] for position in own_positions]
    return positions, pages


def scored_sources(chunks: Sequence[PagedChunk]) -> list[int]:
    """Each scored row's number among all rows."""
    sources: list[int] = []
    end_row = 0
    for chunk in chunks:
        end_row += chunk.row_count
        sources += range(end_row - chunk.scored_rows, end_row)
    return sources
