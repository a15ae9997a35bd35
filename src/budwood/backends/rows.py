"""What both back ends work out about a batch's rows."""

from collections.abc import Sequence

from budwood.backends.interface import PAGE_TOKENS, Segment


def row_places(segments: Sequence[Segment]) -> tuple[list[int], list[int]]:
    """Each row's position in its sequence, and the page that takes its key and value."""
    positions: list[int] = []
    pages: list[int] = []
    for segment in segments:
        own_positions = range(segment.start, segment.start + segment.rows)
        positions += own_positions
        pages += [segment.pages[position // PAGE_TOKENS] for position in own_positions]
    return positions, pages


def scored_sources(segments: Sequence[Segment]) -> list[int]:
    """Each scored row's number among all rows."""
    sources: list[int] = []
    end_row = 0
    for segment in segments:
        end_row += segment.rows
        sources += range(end_row - segment.scored, end_row)
    return sources
