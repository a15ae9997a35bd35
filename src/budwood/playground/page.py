"""The page. Model output is shown only in text boxes, or escaped."""

import html
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import gradio as gr

from budwood.api import Model
from budwood.errors import BudwoodError
from budwood.playground.comparison import Side, as_curl, as_python, compare, read_sliders

MAX_FIELDS = 12
NOBODY = ""
Updates = AsyncGenerator[dict[Any, Any], None]


def _escaped(messages: list[dict[str, str]]) -> list[dict[str, str]]:
    """A Chatbot renders HTML even with Markdown off."""
    return [message | {"content": html.escape(message["content"])} for message in messages]


class Page:
    def __init__(self, model: Model, needs_key: bool) -> None:
        self._model, self._needs_key, main = model, needs_key, model.adapters.main
        with gr.Blocks(title="budwood", analytics_enabled=False, fill_width=True) as self.blocks:
            details = html.escape(f"{model.base.finetune.name} · {model.quantize} · {model.base.device}")
            gr.HTML(f"<h1>budwood</h1><p class='note'>{details}</p>", padding=False)
            with gr.Row():
                with gr.Column(scale=4, min_width=320):
                    self._add_choices()
                    with gr.Tabs(selected="form" if main.recipe.fields else "chat" if main.chats else "text"):
                        self._add_chat()
                        self._add_completion()
                        self._add_form()
                    self._add_details()
                with gr.Column(scale=1, min_width=240):
                    self._add_sliders()
            self._connect()

    def _add_choices(self) -> None:
        adapters, base = self._model.adapters, self._model.base.finetune.name
        other = base if base != adapters.main.name else NOBODY
        with gr.Row():  # custom values, since adapters come and go while the page is open
            self._names = [
                gr.Dropdown([value], value=value, label=label, allow_custom_value=True, min_width=150)
                for label, value in (("Model", adapters.main.name), ("Compare with", other))
            ]
        self._right_columns: list[gr.Column] = []
        self._notes: dict[str, list[gr.HTML]] = {}

    def _add_outputs(self, mode: str, make: Any) -> list[Any]:
        outputs, self._notes[mode] = [], []
        with gr.Row():
            for place in ("left", "right"):
                with gr.Column(min_width=280, elem_id=f"{mode}-{place}") as column:
                    outputs.append(make())
                    self._notes[mode].append(gr.HTML(padding=False))
        self._right_columns.append(column)
        return outputs

    def _add_chat(self) -> None:
        plain: dict[str, Any] = {"render_markdown": False, "buttons": [], "feedback_options": None, "height": 320}
        with gr.Tab("Chat", id="chat"):
            self._chats = self._add_outputs("chat", lambda: gr.Chatbot(placeholder="Ask something.", **plain))
            self._histories = gr.State([[], []])
            self._message = gr.Textbox(
                label="Message", placeholder="Type a message and press Enter", show_label=False, container=False
            )
            with gr.Row():
                self._send = gr.Button("Send", variant="primary", min_width=80)
                self._stops, self._clear = [gr.Button("Stop", min_width=80)], gr.Button("Clear", min_width=80)

    def _add_answers(self, mode: str, action: str) -> tuple[gr.Button, list[Any]]:
        with gr.Row():
            start = gr.Button(action, variant="primary", min_width=80)
            self._stops.append(gr.Button("Stop", min_width=80))
        return start, self._add_outputs(
            mode, lambda: gr.Textbox(lines=8, max_lines=20, interactive=False, buttons=["copy"])
        )

    def _add_completion(self) -> None:
        with gr.Tab("Raw completion", id="text"):
            self._text = gr.Textbox(
                label="Raw prompt", lines=4, placeholder="It is continued as it is, with no template."
            )
            self._continue, self._continuations = self._add_answers("text", "Continue")

    def _add_form(self) -> None:
        with gr.Tab("Form", id="form", render_children=True):
            self._form_hint = gr.HTML(padding=False)
            self._fields = [gr.Textbox(lines=2, visible=False) for _ in range(MAX_FIELDS)]
            self._answer, self._answers = self._add_answers("form", "Answer")

    def _add_details(self) -> None:
        with gr.Accordion("The exact prompt, and this request as code", open=False):
            self._prompt = gr.Textbox(label="Exact prompt", elem_id="prompt", interactive=False, buttons=["copy"])
            self._curl = gr.Textbox(
                label="curl", elem_id="curl", interactive=False, buttons=["copy"], elem_classes="code"
            )
            self._python = gr.Textbox(
                label="Python", elem_id="python", interactive=False, buttons=["copy"], elem_classes="code"
            )

    def _add_sliders(self) -> None:
        self._sliders = [
            gr.Slider(0, 2, step=0.05, label="Temperature", info="0 is greedy"),
            gr.Slider(0, 1, step=0.01, label="Top-p"),
            gr.Slider(0, 200, step=1, label="Top-k", info="0 is all"),
            gr.Slider(1, min(2048, self._model.context // 2), step=1, label="Length"),
            gr.Textbox("", label="Seed", placeholder="Random", max_lines=1),
        ]

    def _connect(self) -> None:
        common, details = [*self._names, *self._sliders], [self._prompt, self._curl, self._python]
        quiet: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
        outputs = [*self._chats, *self._notes["chat"], self._histories, self._message, *details]
        running = [
            gr.on(
                [self._send.click, self._message.submit],
                self._chat,
                {self._message, self._histories, *common},
                outputs,
                **quiet,
            ),
            self._continue.click(
                self._complete, {self._text, *common}, [*self._continuations, *self._notes["text"], *details], **quiet
            ),
            self._answer.click(
                self._fill, {*self._fields, *common}, [*self._answers, *self._notes["form"], *details], **quiet
            ),
        ]
        gr.on([stop.click for stop in self._stops], None, cancels=running, **quiet)
        fresh = [self._clear.click, *(name.change for name in self._names)]
        gr.on(
            [*fresh, *(chat.clear for chat in self._chats)],
            lambda: [[], [], "", "", [[], []]],
            None,
            outputs[:5],
            cancels=running[0],
            **quiet,
        )
        self.blocks.load(self._list_names, None, self._names, **quiet)
        gr.on(
            [self.blocks.load, self._names[0].change],
            self._show_recipe,
            self._names[0],
            [self._form_hint, *self._fields, *self._sliders[:4]],
            **quiet,
        )
        labelled = [*self._chats, *self._continuations, *self._answers]
        gr.on([self.blocks.load, *fresh[1:]], self._show_sides, self._names, [*labelled, *self._right_columns], **quiet)

    def _list_names(self) -> list[Any]:
        names = self._model.adapters.names()
        return [gr.update(choices=names), gr.update(choices=[("Nothing", NOBODY), *names])]

    def _show_sides(self, left: str, right: str) -> list[Any]:
        return [gr.update(label=name) for name in (left, right) * 3] + [
            gr.update(visible=bool(right)) for _ in range(3)
        ]

    def _show_recipe(self, name: str) -> list[Any]:
        try:
            finetune = self._model.adapters.get(name)
        except BudwoodError as error:
            raise gr.Error(html.escape(str(error)), print_exception=False) from error
        recipe = finetune.recipe
        fields = [gr.update(label=name, value=default or "", visible=True) for name, default in recipe.fields.items()]
        fields += [gr.update(visible=False) for _ in range(MAX_FIELDS)]
        own = finetune.settings({})
        length = min(own.max_new_tokens, 256, self._model.context // 2)
        sliders = [min(own.temperature, 2) * own.do_sample, own.top_p, min(max(own.top_k, 0), 200), length]
        hint = (
            "" if recipe.fields else "<p class='note'>A form needs a recipe with fields, and this model has none.</p>"
        )
        return [hint, *fields[:MAX_FIELDS], *sliders]

    async def _run(
        self, mode: str, values: dict[Any, Any], inputs: list[Any], request: gr.Request
    ) -> AsyncGenerator[tuple[list[Side], dict[Any, Any]], None]:
        """The sides as they grow, with the updates that every mode shares."""
        names, sliders = [values[name] for name in self._names if values[name]], [values[one] for one in self._sliders]
        options = read_sliders(sliders) | ({"raw": True} if mode == "text" else {})
        url = request.headers.get("origin") or f"http://{request.headers['host']}"
        code: dict[Any, Any] = {}
        private = {"cache_salt": f"page {request.session_hash}"}  # visitors share a password, but no cache
        async with aclosing(compare(self._model, names, inputs, options | private)) as comparison:
            async for sides in comparison:
                if not code and sides[0].prompt:
                    code[self._curl] = as_curl(url, self._needs_key, names[0], inputs[0], options)
                    code[self._python] = as_python(self._model, names[0], inputs[0], options)
                notes = [f"<p class='note {'failed' * side.failed}'>{html.escape(side.note)}</p>" for side in sides]
                yield sides, dict(zip(self._notes[mode], notes, strict=False)) | code | {self._prompt: sides[0].prompt}

    async def _chat(self, values: dict[Any, Any], request: gr.Request) -> Updates:
        histories, turn = values[self._histories], {"role": "user", "content": values[self._message]}
        if not turn["content"].strip():
            yield {self._message: ""}
            return
        is_single_turn = bool(self._model.adapters.get(values[self._names[0]]).recipe.prompt.messages)
        inputs, update = [[turn] if is_single_turn else [*history, turn] for history in histories], {self._message: ""}
        async with aclosing(self._run("chat", values, inputs, request)) as steps:
            async for sides, shared in steps:
                shown = [
                    [*before, turn, {"role": "assistant", "content": side.text}]
                    for before, side in zip(histories, sides, strict=False)
                ]
                kept = [
                    before if side.failed else now for before, now, side in zip(histories, shown, sides, strict=False)
                ]
                yield (
                    shared
                    | update
                    | dict(zip(self._chats, map(_escaped, shown), strict=False))
                    | {self._histories: [*kept, []][:2]}
                )
                update = {}

    async def _complete(self, values: dict[Any, Any], request: gr.Request) -> Updates:
        async with aclosing(self._run("text", values, [values[self._text]] * 2, request)) as steps:
            async for sides, shared in steps:
                yield shared | {box: side.text for box, side in zip(self._continuations, sides, strict=False)}

    async def _fill(self, values: dict[Any, Any], request: gr.Request) -> Updates:
        names = self._model.adapters.get(values[self._names[0]]).recipe.fields
        fields = {name: values[box] for name, box in zip(names, self._fields, strict=False)}
        async with aclosing(self._run("form", values, [fields] * 2, request)) as steps:
            async for sides, shared in steps:
                yield shared | {box: side.text for box, side in zip(self._answers, sides, strict=False)}
