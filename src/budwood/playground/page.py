"""The page. Model output is shown only in text boxes, or escaped."""

import html
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, NamedTuple

import gradio as gr

from budwood.api import Input, Model
from budwood.errors import BudwoodError
from budwood.playground.comparison import Side, as_curl, as_python, compare, generation_options

MAX_FIELDS = 12
MAX_TEMPERATURE = 2
MAX_TOP_K = 200
MAX_LENGTH = 2048
LONGEST_DEFAULT_LENGTH = 256
NOBODY = ""
QUIET = {"show_progress": "hidden", "api_visibility": "private"}  # for every event

Values = dict[gr.components.Component, Any]  # what components hold, or are to show
Updates = AsyncGenerator[Values, None]
Change = dict[str, object]  # from `gr.update`


class Sliders(NamedTuple):
    temperature: gr.Slider
    top_p: gr.Slider
    top_k: gr.Slider
    length: gr.Slider


def _escaped(messages: list[dict[str, str]]) -> list[dict[str, str]]:
    """A Chatbot renders HTML even with Markdown off."""
    return [message | {"content": html.escape(message["content"])} for message in messages]


def _note(side: Side) -> str:
    classes = "note failed" if side.failed else "note"
    return f"<p class='{classes}'>{html.escape(side.note)}</p>"


class Page:
    def __init__(self, model: Model, needs_key: bool) -> None:
        self._model = model
        self._needs_key = needs_key
        self._right_columns: list[gr.Column] = []
        self._notes: dict[str, list[gr.HTML]] = {}  # for each tab: the left one and the right one
        self._stops: list[gr.Button] = []
        with gr.Blocks(title="budwood", analytics_enabled=False, fill_width=True) as self.blocks:
            details = html.escape(f"{model.base.finetune.name} · {model.quantize} · {model.base.device}")
            gr.HTML(f"<h1>budwood</h1><p class='note'>{details}</p>", padding=False)
            with gr.Row():
                with gr.Column(scale=4, min_width=320):
                    self._add_choices()
                    with gr.Tabs(selected=self._first_tab()):
                        self._add_chat()
                        self._add_completion()
                        self._add_form()
                    self._add_details()
                with gr.Column(scale=1, min_width=240):
                    self._add_sliders()
            self._connect_requests()
            self._connect_choices()

    def _first_tab(self) -> str:
        main = self._model.adapters.main
        if main.recipe.fields:
            return "form"
        return "chat" if main.chats else "text"

    def _add_choices(self) -> None:
        main = self._model.adapters.main.name
        base = self._model.base.finetune.name
        other = base if base != main else NOBODY
        with gr.Row():  # custom values, since adapters come and go while the page is open
            self._left = gr.Dropdown([main], value=main, label="Model", allow_custom_value=True, min_width=150)
            self._right = gr.Dropdown(
                [other], value=other, label="Compare with", allow_custom_value=True, min_width=150
            )
        self._names = [self._left, self._right]

    def _add_outputs(self, mode: str, make: Callable[[], gr.components.Component]) -> list[gr.components.Component]:
        outputs = []
        self._notes[mode] = []
        with gr.Row():
            for place in ("left", "right"):
                with gr.Column(min_width=280, elem_id=f"{mode}-{place}") as column:
                    outputs.append(make())
                    self._notes[mode].append(gr.HTML(padding=False))
        self._right_columns.append(column)
        return outputs

    def _add_chat(self) -> None:
        plain = {"render_markdown": False, "buttons": [], "feedback_options": None, "height": 320}
        with gr.Tab("Chat", id="chat"):
            self._chats = self._add_outputs("chat", lambda: gr.Chatbot(placeholder="Ask something.", **plain))
            self._histories = gr.State([[], []])
            self._message = gr.Textbox(
                label="Message", placeholder="Type a message and press Enter", show_label=False, container=False
            )
            with gr.Row():
                self._send = gr.Button("Send", variant="primary", min_width=80)
                self._stops.append(gr.Button("Stop", min_width=80))
                self._clear = gr.Button("Clear", min_width=80)

    def _add_answers(self, mode: str, action: str) -> tuple[gr.Button, list[gr.Textbox]]:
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
        self._sliders = Sliders(
            temperature=gr.Slider(0, MAX_TEMPERATURE, step=0.05, label="Temperature", info="0 is greedy"),
            top_p=gr.Slider(0, 1, step=0.01, label="Top-p"),
            top_k=gr.Slider(0, MAX_TOP_K, step=1, label="Top-k", info="0 is all"),
            length=gr.Slider(1, min(MAX_LENGTH, self._model.context // 2), step=1, label="Length"),
        )
        self._seed = gr.Textbox("", label="Seed", placeholder="Random", max_lines=1)

    def _connect_requests(self) -> None:
        choices = {*self._names, *self._sliders, self._seed}
        details = [self._prompt, self._curl, self._python]
        conversation = [*self._chats, *self._notes["chat"], self._histories]
        chatting = gr.on(
            [self._send.click, self._message.submit],
            self._chat,
            inputs={self._message, self._histories, *choices},
            outputs=[*conversation, self._message, *details],
            **QUIET,
        )
        completing = self._continue.click(
            self._complete,
            inputs={self._text, *choices},
            outputs=[*self._continuations, *self._notes["text"], *details],
            **QUIET,
        )
        filling = self._answer.click(
            self._fill,
            inputs={*self._fields, *choices},
            outputs=[*self._answers, *self._notes["form"], *details],
            **QUIET,
        )
        gr.on([stop.click for stop in self._stops], None, cancels=[chatting, completing, filling], **QUIET)
        restarts = [self._clear.click, self._left.change, self._right.change, *(chat.clear for chat in self._chats)]
        gr.on(restarts, self._forget_conversation, inputs=None, outputs=conversation, cancels=chatting, **QUIET)

    def _connect_choices(self) -> None:
        self.blocks.load(self._list_names, inputs=None, outputs=self._names, **QUIET)
        gr.on(
            [self.blocks.load, self._left.change],
            self._show_recipe,
            inputs=self._left,
            outputs=[self._form_hint, *self._fields, *self._sliders],
            **QUIET,
        )
        gr.on(
            [self.blocks.load, self._left.change, self._right.change],
            self._show_sides,
            inputs=self._names,
            outputs=[*self._chats, *self._continuations, *self._answers, *self._right_columns],
            **QUIET,
        )

    def _forget_conversation(self) -> Values:
        chats: Values = {chat: [] for chat in self._chats}
        return chats | dict.fromkeys(self._notes["chat"], "") | {self._histories: [[], []]}

    def _list_names(self) -> list[Change]:
        names = self._model.adapters.names()
        return [gr.update(choices=names), gr.update(choices=[("Nothing", NOBODY), *names])]

    def _show_sides(self, left: str, right: str) -> Values:
        shown = {column: gr.update(visible=bool(right)) for column in self._right_columns}
        for left_box, right_box in (self._chats, self._continuations, self._answers):
            shown[left_box] = gr.update(label=left)
            shown[right_box] = gr.update(label=right)
        return shown

    def _show_recipe(self, name: str) -> Values:
        try:
            finetune = self._model.adapters.get(name)
        except BudwoodError as error:
            raise gr.Error(html.escape(str(error)), print_exception=False) from error
        fields = finetune.recipe.fields
        shown = {box: gr.update(visible=False) for box in self._fields}
        for box, (label, default) in zip(self._fields, fields.items(), strict=False):
            shown[box] = gr.update(label=label, value=default or "", visible=True)
        hint = "<p class='note'>A form needs a recipe with fields, and this model has none.</p>"
        shown[self._form_hint] = "" if fields else hint

        own = finetune.settings({})
        return shown | {
            self._sliders.temperature: min(own.temperature, MAX_TEMPERATURE) if own.do_sample else 0,
            self._sliders.top_p: own.top_p,
            self._sliders.top_k: min(max(own.top_k, 0), MAX_TOP_K),
            self._sliders.length: min(own.max_new_tokens, LONGEST_DEFAULT_LENGTH, self._model.context // 2),
        }

    async def _run(
        self, mode: str, values: Values, inputs: list[Input], request: gr.Request
    ) -> AsyncGenerator[tuple[list[Side], Values], None]:
        """The sides as they grow, with the updates that every mode shares."""
        names = [values[choice] for choice in self._names if values[choice]]
        options = generation_options(
            temperature=values[self._sliders.temperature],
            top_p=values[self._sliders.top_p],
            top_k=values[self._sliders.top_k],
            length=values[self._sliders.length],
            seed=values[self._seed],
        )
        if mode == "text":
            options["raw"] = True
        url = request.headers.get("origin") or f"http://{request.headers['host']}"
        code: Values = {}
        private = {"cache_salt": f"page {request.session_hash}"}  # visitors share a password, but no cache
        async with aclosing(compare(self._model, names, inputs, options | private)) as comparison:
            async for sides in comparison:
                prompt = sides[0].prompt
                if prompt and not code:
                    code[self._curl] = as_curl(url, self._needs_key, names[0], inputs[0], options)
                    code[self._python] = as_python(self._model, names[0], inputs[0], options)
                notes = {note: _note(side) for note, side in zip(self._notes[mode], sides, strict=False)}
                yield sides, notes | code | {self._prompt: prompt}

    async def _chat(self, values: Values, request: gr.Request) -> Updates:
        histories = values[self._histories]
        turn = {"role": "user", "content": values[self._message]}
        clear_message = {self._message: ""}
        if not turn["content"].strip():
            yield clear_message
            return
        is_single_turn = bool(self._model.adapters.get(values[self._left]).recipe.prompt.messages)
        inputs: list[Input] = [[turn] if is_single_turn else [*history, turn] for history in histories]
        async with aclosing(self._run("chat", values, inputs, request)) as steps:
            async for sides, shared in steps:
                shown = {}
                new_histories: list[list[dict[str, str]]] = [[], []]
                for place, side in enumerate(sides):
                    conversation = [*histories[place], turn, {"role": "assistant", "content": side.text}]
                    shown[self._chats[place]] = _escaped(conversation)
                    new_histories[place] = histories[place] if side.failed else conversation
                yield shared | clear_message | shown | {self._histories: new_histories}
                clear_message = {}  # only once, since the next message may be typed already

    async def _complete(self, values: Values, request: gr.Request) -> Updates:
        text = values[self._text]
        async with aclosing(self._run("text", values, [text, text], request)) as steps:
            async for sides, shared in steps:
                yield shared | {box: side.text for box, side in zip(self._continuations, sides, strict=False)}

    async def _fill(self, values: Values, request: gr.Request) -> Updates:
        names = self._model.adapters.get(values[self._left]).recipe.fields
        fields = {name: values[box] for name, box in zip(names, self._fields, strict=False)}
        async with aclosing(self._run("form", values, [fields, fields], request)) as steps:
            async for sides, shared in steps:
                yield shared | {box: side.text for box, side in zip(self._answers, sides, strict=False)}
