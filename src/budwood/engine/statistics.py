"""What speculation has done since a model was loaded."""

from dataclasses import replace
from typing import NamedTuple

from budwood.engine.drafter import GuessCount, GuessCounts
from budwood.engine.loop import Engine
from budwood.engine.runner import PageUse


class SpeculationStatistics(NamedTuple):
    steps: int
    from_draft: GuessCount
    from_text: GuessCount  # copies, and what the adapter predicted before
    draft_rows: int  # tokens that the draft model computed, those of prompts too
    draft_kv_pages: int
    draft_kv_pages_in_use: int

    @classmethod
    def of(cls, engine: Engine) -> "SpeculationStatistics":
        speculation = engine.speculation
        counts = speculation.counts if speculation else GuessCounts()
        pages = engine.draft.runner.page_use() if engine.draft else PageUse()
        return cls(
            steps=engine.steps,
            from_draft=replace(counts.from_model),
            from_text=replace(counts.from_text),
            draft_rows=speculation.model.computed_rows if speculation and speculation.model else 0,
            draft_kv_pages=pages.total,
            draft_kv_pages_in_use=pages.in_use,
        )
