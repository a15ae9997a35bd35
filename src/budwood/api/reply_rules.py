"""What a reply must keep to: its grammar, its calls and its thinking."""

from budwood.api.chat_options import ChatOptions
from budwood.engine.tasks import Constraint
from budwood.finetunes.finetune import Finetune
from budwood.recipes.prompts import Prompt
from budwood.settings import Settings
from budwood.text.grammar import Grammar
from budwood.text.grammar_source import grammar_source
from budwood.text.replies.call_grammar import call_grammar
from budwood.text.replies.guidance import Guidance, Trigger
from budwood.text.replies.plan import ReplyPlan
from budwood.text.replies.thought import Phase, Script, Thought, ThoughtRules
from budwood.text.tools import Tools


class ReplyRules:
    """They are built once, for all the prompts of a request."""

    def __init__(
        self,
        finetune: Finetune,
        settings: Settings,
        *,
        tools: Tools | None,
        chat: ChatOptions,
        end_ids: frozenset[int],
        tenant: str,
    ) -> None:
        self._language = finetune.language
        self._markers = finetune.language.chat.markers
        self._settings = settings
        self._tools = tools
        self._chat = chat
        self._end_ids = end_ids

        source = grammar_source(settings)
        self._trigger = None
        self._has_call_grammar = bool(tools and (tools.required or settings.json_schema is not None))
        trigger = self._markers.format.calls.trigger
        if tools and self._has_call_grammar:
            source = call_grammar(self._markers, tools, or_answer=settings.json_schema)
        elif tools and tools.strict_names and not source and not trigger.startswith("{"):  # JSON may be an answer too
            source = call_grammar(self._markers, tools)
            tokenize = self._language.grammars.tokenize
            self._trigger = Trigger(self._markers.format_bytes(trigger), self._ids(trigger), tokenize)
        self._grammar = source and Grammar(self._language.grammars.compile(source, tenant), end_ids)

    def _ids(self, format_text: str) -> tuple[int, ...]:
        ids: list[int] = []
        for piece in self._markers.split(format_text):
            ids += [piece] if isinstance(piece, int) else self._language.grammars.tokenize(piece.encode())
        return tuple(ids)

    def plan(self, prompt: Prompt) -> ReplyPlan:
        is_raw = prompt.supplied is None
        thought = None if is_raw else self._first_thought(prompt)
        return ReplyPlan(self._markers, self._tools, prompt.text, thought, self._settings.bad_words)

    def constraint(self, plan: ReplyPlan) -> Constraint | None:
        thought = plan.thought
        if thought is None:
            return None if self._trigger else self._grammar
        if thought.phase is Phase.ANSWER and not self._trigger:
            return self._grammar
        # An agent can do nothing with a reply that is only thinking, which SmolLM3 gives after one result in five.
        owes_answer = bool(self._grammar or self._tools)
        if not owes_answer and thought.rules.budget_tokens is None:
            return None
        return Guidance(thought, self._grammar, self._end_ids, self._trigger, owes_answer)

    def _first_thought(self, prompt: Prompt) -> Thought:
        thinking = self._markers.format.thinking
        opening = thinking.opening.rstrip()
        ending = prompt.text.rstrip()
        begun = prompt.messages[-1]["content"] if self._chat.continues and prompt.messages else ""
        if ending.endswith(opening) or begun.rfind(opening) > begun.rfind(thinking.closing):
            return Thought(self._thought_rules(may_think=True), Phase.THINKING).scripted()
        if begun.strip() or ending.endswith(thinking.answer_header or thinking.closing):
            return Thought(self._thought_rules(may_think=False), Phase.ANSWER)
        if not self._grammar or self._trigger:
            return Thought(self._thought_rules(may_think=True), Phase.START)

        # A grammar leaves the model no way to begin thinking, so we begin for it.
        if self._chat.asks_to_think or (thinking.is_always_on and self._chat.budget_tokens != 0):
            rules = self._thought_rules(may_think=True)
            return Thought(rules, Phase.START, forced=rules.script.opening)
        header = () if self._has_call_grammar else self._ids(thinking.answer_header)
        return Thought(self._thought_rules(may_think=False), Phase.LEAD_IN if header else Phase.ANSWER, forced=header)

    def _thought_rules(self, may_think: bool) -> ThoughtRules:
        markers = self._markers
        thinking = markers.format.thinking
        has_grammar = bool(self._grammar) and not self._trigger
        budget_tokens = self._chat.budget_tokens if may_think else None
        script = Script()
        if may_think and (has_grammar or budget_tokens is not None):
            header = thinking.answer_header if has_grammar and not self._has_call_grammar else ""
            closing = self._ids(thinking.closing)
            script = Script(
                opening=self._ids(thinking.opening),
                closing=closing,
                closing_end=self._ids(thinking.closing[-1]) if len(closing) > 1 else (),
                lead_in=self._ids(thinking.resumption + header),
            )
        return ThoughtRules(
            markers=markers,
            opening=markers.format_bytes(thinking.opening),
            closing=markers.format_bytes(thinking.closing),
            lead_in=markers.format_bytes(thinking.resumption + thinking.answer_header).lstrip(),
            script=script,
            budget_tokens=budget_tokens,
            has_grammar=has_grammar,
        )
