"""The one request type: an input and its options, checked and made into a task for the engine."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from budwood import cache
from budwood.api.chat_options import CHAT_OPTIONS, read_chat_options
from budwood.api.constraints import Constraints, check_ids
from budwood.api.reply_rules import ReplyRules
from budwood.checkpoints.kinds import Kind
from budwood.engine.tasks import Task
from budwood.errors import ContextError, RequestError
from budwood.finetunes.finetune import Finetune
from budwood.recipes.prompts import Framing, Prompt, Prompter
from budwood.settings import GRAMMARS, Settings, read_settings, read_switch
from budwood.text.replies.plan import ReplyPlan
from budwood.text.tools import read_tools

TOOL_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls")
OTHER_OPTIONS = ("raw", "extract", "fit_to_context", "cache_salt", *TOOL_OPTIONS, *CHAT_OPTIONS)  # besides settings
SALT_FIELDS = ("cache_salt", "prompt_cache_key", "user")
SEED_BITS = 63


def divided(tenant: str, given: Mapping[str, Any]) -> str:
    """The part of a tenant that a request names. Requests share caches only if all their salts are the same."""
    salts = [given.get(name) for name in SALT_FIELDS]
    return tenant if all(salt is None for salt in salts) else cache.digest(tenant, salts)


class VectorShape(NamedTuple):
    """Of an embedding."""

    dimensions: int | None = None  # None for all
    normalizes: bool = False


@dataclass(frozen=True)
class Request:
    finetune: Finetune
    prompt: Prompt
    task: Task
    plan: ReplyPlan
    extracts: bool = False
    shape: VectorShape = VectorShape()

    @property
    def settings(self) -> Settings:
        return self.task.settings

    @property
    def sequence_count(self) -> int:
        """How many it runs at once."""
        return max(self.settings.num_return_sequences, self.settings.num_beams)


class RequestMaker:
    """Reads options once, for any number of inputs. The engine shares its places as if those were one request."""

    def __init__(self, finetune: Finetune, context: int, options: Mapping[str, Any], tenant: str = "") -> None:
        finetune.require(Kind.WRITER)
        recipe = finetune.recipe
        self._finetune = finetune
        self._total_tokens = min(context, recipe.prompt.max_total_tokens or context)
        self._party = object()
        self._tenant = divided(tenant, options)

        wants_extraction = read_switch(options, "extract")
        if wants_extraction is None:
            wants_extraction = not recipe.output.when
        self._extracts = wants_extraction and recipe.output.extract is not None
        self._fits_to_context = bool(read_switch(options, "fit_to_context"))
        allows_several_calls = read_switch(options, "parallel_tool_calls") is not False
        tools = read_tools(options.get("tools"), options.get("tool_choice"), allows_several_calls)
        self._asked = read_settings({name: value for name, value in options.items() if name not in OTHER_OPTIONS})
        self._settings = finetune.settings(self._asked)
        if tools and tools.required:  # the call's grammar takes their place
            self._settings = replace(self._settings, **{name: getattr(Settings, name) for name in GRAMMARS})
        self._has_seed = any("seed" in layer for layer in (finetune.defaults, recipe.generation, self._asked))
        if finetune.guards and self._settings.logprobs:
            message = "With safety checks on, the likeliest other tokens are not reported: none checks them."
            raise RequestError(message, "logprobs")

        chat = read_chat_options(options, finetune.language.chat, self._settings.thinking_budget)
        framing = Framing(
            raw=bool(read_switch(options, "raw")),
            tools=tools.definitions if tools else None,
            variables=chat.variables,
            derived_variables=chat.derived,
            continues=chat.continues,
            truncate=self._settings.truncate,
        )
        self._prompter = Prompter(recipe, finetune.language, framing)
        self._constraints = Constraints(finetune, self._settings, self._asked, tools is not None, self._tenant)
        self._reply_rules = ReplyRules(
            finetune, self._settings, tools=tools, chat=chat, end_ids=self._constraints.end_ids, tenant=self._tenant
        )

    def count_tokens(self, given: Any) -> int:
        """Of its prompt, even one that does not fit."""
        return self._prompter.count_tokens(given, self._total_tokens)

    def make(self, given: Any) -> Request:
        prompt = self._prompter.build(given, self._prompt_limit())
        check_ids("inputs", prompt.token_ids, self._finetune.adapter.vocabulary)
        settings = replace(
            self._settings,
            max_new_tokens=self._new_tokens(len(prompt.token_ids)),
            seed=self._settings.seed if self._has_seed else secrets.randbits(SEED_BITS),
        )
        plan = self._reply_rules.plan(prompt)
        constraints = self._constraints.after_prompt(prompt.token_ids)
        if grammar := self._reply_rules.constraint(plan):
            constraints.append(grammar)
        stops = self._constraints.stops
        task = Task(
            prompt=prompt.token_ids,
            adapter=self._finetune.adapter,
            settings=settings,
            penalties=self._constraints.penalties,
            end_ids=self._constraints.end_ids,
            constraints=constraints,
            stops=stops.for_reply(plan.thought) if stops and plan.thought else stops,
            tenant=self._tenant,
            party=self._party,
        )
        return Request(self._finetune, prompt, task, plan, self._extracts)

    def _prompt_limit(self) -> int:
        """A prompt that may be trimmed leaves room for the answer. Any other needs room for only one token."""
        recipe = self._finetune.recipe
        total = self._total_tokens
        wanted = self._settings.max_new_tokens
        may_trim = recipe.prompt.trim != "refuse" or self._settings.truncate is not None
        if "max_new_tokens" in self._asked:
            reserved = wanted if may_trim and wanted < total else min(wanted, 1)
        elif may_trim and "max_new_tokens" in recipe.generation:
            reserved = min(wanted, total // 2)  # a default length gives way to the prompt
        else:
            reserved = 1
        return min(total - reserved, recipe.prompt.max_tokens or total)

    def _new_tokens(self, prompt_tokens: int) -> int:
        recipe = self._finetune.recipe
        wanted = self._settings.max_new_tokens
        room = self._total_tokens - prompt_tokens
        if "max_new_tokens" in self._asked:
            if wanted > room and "max_new_tokens" not in recipe.limits and not self._fits_to_context:
                sizes = (
                    f"The prompt has {prompt_tokens} tokens, which leaves room for {room} of the {self._total_tokens}"
                )
                raise ContextError(f"{sizes} that fit, but max_new_tokens is {wanted}.", "max_new_tokens")
        elif self._settings.max_length is not None and "max_new_tokens" not in recipe.generation:
            if self._settings.max_length <= prompt_tokens:
                message = f"The prompt has {prompt_tokens} tokens, but max_length is {self._settings.max_length}."
                raise RequestError(message, "max_length")
            wanted = min(self._settings.max_length - prompt_tokens, recipe.limits.get("max_new_tokens", room))
        return min(wanted, room)
