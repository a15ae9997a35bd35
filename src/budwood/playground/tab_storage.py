"""Keeps the page's values over a reload, which is how Gradio reconnects to a server that was away.

They are in the browser's `sessionStorage`, so they belong to one tab and end with it.
"""

import json
from collections.abc import Sequence

import gradio as gr

from budwood.playground.parts import QUIET


def keep(blocks: gr.Blocks, components: Sequence[gr.components.Component], key: str) -> gr.events.Dependency:
    """Gives the event that restores them. A page with another `key` starts afresh."""
    quoted_key = json.dumps(key)
    # Until they are restored, the components hold first values, which must not replace the stored ones.
    save = f"(...values) => {{ if (window.isRestored) sessionStorage.setItem({quoted_key}, JSON.stringify(values)) }}"
    restore = f"""(...values) => {{
        window.isRestored = true
        return JSON.parse(sessionStorage.getItem({quoted_key})) ?? values
    }}"""
    gr.on([component.change for component in components], None, list(components), js=save, **QUIET)
    return blocks.load(None, list(components), list(components), js=restore, **QUIET)
