"""Each built-in job through the interface that its script had, and each of that script's faults."""

import json
import re

import pytest
from support import oracle
from support.commands import assert_refused, serving, serving_process
from support.commands import budwood as run
from support.real import PROSE, chat
from support.tiny import BOS, END_OF_TURN, EOS, make_tokenizer

import budwood

LESSON = (
    "Below is an instruction that describes how to create a lesson plan, paired with an input that provides further"
    " context. Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n"
    "### Input:\n{input}\n\n### Response:\n"
)
QA = (
    "You are a QA assistant. Use only the provided context."
    " If the answer is not present in the context, say so clearly."
)
GREEDY = {"do_sample": False, "max_new_tokens": 12}


@pytest.fixture(scope="module")
def expected(tiny):
    """What transformers and PEFT write after some ids."""
    reference = oracle.reference(tiny.base(), tiny.adapter("plain"))
    options = GREEDY | {"eos_token_id": [EOS, END_OF_TURN]}
    return lambda ids, **more: make_tokenizer().decode(oracle.generate(reference, ids, **options, **more)[0], True)


@pytest.fixture(scope="module")
def handler(tiny):
    return lambda recipe, path=None: budwood.EndpointHandler(
        str(path or tiny.adapter("plain")), recipe=recipe, quantize="none"
    )


class TestTaskList:
    @pytest.fixture(scope="class")
    def post(self, handler):
        with serving(handler("task-list").model) as server:
            yield (
                lambda inputs, parameters, **more: (
                    server.call("/generate", {"inputs": inputs, "parameters": parameters} | more).json
                )
            )

    def test_request_and_reply(self, tiny):
        variables = {
            "MODEL_ID": str(tiny.adapter("plain")),
            "LOAD_IN_4BIT": "true",
            "LOAD_IN_8BIT": "false",
            "FINETUNNED": "1",
        }
        parameters = {"max_new_tokens": 9, "temperature": 1.0, "top_p": None, "num_return_sequences": 2}
        with serving_process("--recipe", "task-list", **variables) as server:
            reply = server.call("/generate", {"inputs": ["a", "b"], "parameters": parameters, "options": {}}).json
            assert server.call("/info").json["quantize"] == "nf4"
        assert [(list(item), item["generated_text"][0]) for item in reply] == [(["generated_text"], c) for c in "aabb"]
        assert reply[0] != reply[1]

    def test_greedy_text(self, post, expected):
        assert post("The type", GREEDY) == [
            {"generated_text": "The type" + expected(make_tokenizer()("The type").input_ids)}
        ]

    def test_both_quantisations_at_once(self, tiny):
        assert_refused(run("serve", tiny.base(), "--port", 0, LOAD_IN_4BIT="1", LOAD_IN_8BIT="True"), "both set")

    def test_false_is_off(self, post):
        assert post("OUTPUT:\n", {"choice": ["[1] x"]}, superagi_task_gen="false") == [
            {"generated_text": "OUTPUT:\n[1] x"}
        ]

    def test_brackets_in_strings_and_nested_lists(self, post):
        assert post("OUTPUT:\n", {"choice": ['["a]", [1]] x']}, superagi_task_gen=True) == [
            {"generated_text": '["a]", [1]]'}
        ]

    def test_a_text_without_a_list_spoils_no_other(self, post):
        reply = post(["OUTPUT:\n", "none"], {"choice": ["[1]."]}, superagi_task_gen=True)
        assert reply == [{"generated_text": "[1]"}, {"generated_text": "none[1]."}]


class TestLessonPlan:
    FIELDS = {"instruction": "Teach fractions.", "input": "Age 9"}  # noqa: RUF012

    @pytest.fixture(scope="class")
    def call(self, handler):
        return handler("lesson-plan")

    def test_request_and_reply_on_a_cpu(self, tiny):
        call = budwood.EndpointHandler(str(tiny.adapter("plain")), recipe="lesson-plan")
        replies = [call({"inputs": self.FIELDS}), call(self.FIELDS)]
        for reply in replies:
            assert reply.keys() == {"generated_text", "time"} and re.fullmatch(r"\d+\.\d\d s", reply["time"])
            assert reply["generated_text"].startswith(LESSON.format(**self.FIELDS))
        assert call.model.quantize == "nf4" and replies[0]["generated_text"] != replies[1]["generated_text"]
        assert call({})["generated_text"].startswith(LESSON.format(instruction="", input=""))

    def test_parameters_apply_and_greedy_text_matches(self, call, expected):
        prompt = LESSON.format(**self.FIELDS)
        assert call({"inputs": self.FIELDS, "parameters": GREEDY})["generated_text"] == prompt + expected(
            make_tokenizer()(prompt).input_ids
        )

    def test_a_newer_config_field(self, tiny, tmp_path, handler):
        path = tiny.copy(tiny.adapter("plain"), tmp_path / "a") / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"future_config": None, "use_future": False}))
        assert handler("lesson-plan", path.parent)({"inputs": "a"})["generated_text"]

    def test_a_long_input_leaves_the_answer_cue(self, call):
        result = call.model.generate({"instruction": "Teach.", "input": PROSE}, max_new_tokens=24)
        assert re.search(r"Teach\.\n\n### Input:\n.+\n\n### Response:\n$", result.prompt)
        assert 995 < len(result.prompt_token_ids) <= 1000 < result.trimmed_tokens
        with serving(call.model) as server:
            assert int(server.call("/", {"inputs": {"input": PROSE}}).headers["x-budwood-trimmed-tokens"]) > 1000

    def test_extra_fields_and_max_length_are_taken_as_the_script_took_them(self, call):
        plain = {"inputs": self.FIELDS, "parameters": {"seed": 1}}
        more = {"inputs": self.FIELDS | {"grade": 4, "instructions": ""}, "parameters": {"seed": 1, "max_length": 20}}
        assert call(more)["generated_text"] == call(plain)["generated_text"]
        with serving(call.model) as server:
            assert server.call("/", more).json["generated_text"] == call(plain)["generated_text"]
        with pytest.raises(budwood.RequestError, match="Did you mean 'instruction'"):
            call({"inputs": {"instuction": "Teach."}})

    def test_a_plain_string(self, call):
        assert call({"inputs": "Teach."})["generated_text"].startswith(LESSON.format(instruction="Teach.", input=""))


class TestProofStep:
    @pytest.fixture(scope="class")
    def call(self, tiny, handler):
        return handler("proof-step", tiny.base(style="pieces", max_position_embeddings=8192))

    def test_request_and_reply(self, call):
        [reply] = call({"inputs": "Lemma a.", "parameters": {"choice": [" intros. auto."]}})
        assert reply.keys() == {"generated_text", "generated_ids"}
        assert reply["generated_text"] == " intros."  # with its leading space and its period
        assert (
            len(
                call({"inputs": "a", "parameters": {"max_new_tokens": 500, "bad_words": ["."], "ignore_eos": True}})[0][
                    "generated_ids"
                ]
            )
            == 75
        )

    def test_greedy_text(self, handler, expected):
        [reply] = handler("proof-step")({"inputs": "The type", "parameters": GREEDY})
        assert reply["generated_text"] == expected(
            make_tokenizer()("The type").input_ids,
            bad_words_ids=[make_tokenizer()(end).input_ids[1:] for end in "\n\r"],
        )

    @pytest.mark.parametrize(
        ("prompt", "text"), [("a", "x (* y"), ("a (", "* y"), ("a", "x\ny"), ("a", "Abort"), ("Admi", "tted")]
    )
    def test_banned_text_cannot_be_spelt(self, call, prompt, text):
        with pytest.raises(budwood.RequestError, match="no token"):
            call({"inputs": prompt, "parameters": {"choice": [text]}})

    def test_client_ids_add_to_the_bans_and_are_checked(self, call):
        first = call({"inputs": "a", "parameters": GREEDY})[0]["generated_ids"][0]
        assert (
            first
            not in call({"inputs": "a", "parameters": GREEDY, "additional_bad_words_ids": [[first]]})[0][
                "generated_ids"
            ]
        )
        assert call({"inputs": "a", "additional_bad_words_ids": []})
        for bad in ([[10**6]], [[-1]], [[]], ["a"]):
            with pytest.raises(budwood.RequestError, match="bad_words_ids"):
                call({"inputs": "a", "additional_bad_words_ids": bad})

    def test_trimming_keeps_bos_and_the_end(self, call):
        ids = call.model.prepare(PROSE).prompt.token_ids
        assert ids == [BOS, *make_tokenizer("pieces")(PROSE).input_ids[-(4092 - 75 - 1) :]]


class TestGroundedQa:
    @pytest.fixture(scope="class")
    def call(self, handler):
        return handler("grounded-qa")

    def test_request_reply_and_one_bos(self, call, expected):
        messages = [{"role": "system", "content": QA}, *chat("Context:\nSky.\n\nQuestion: What?")]
        ids = make_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        reply = call(
            {"inputs": {"context": "Sky.", "question": "What?"}, "parameters": {"max_new_tokens": 12, "debug": True}}
        )
        assert reply == {
            "generated_text": expected(ids).strip(),
            "prompt": make_tokenizer().decode(ids),
            "messages": messages,
        }
        assert list(call({"inputs": messages, "parameters": None})) == ["generated_text"]

    @pytest.mark.parametrize(
        ("given", "content"), [("Hi", "Hi"), (42, "42"), ({"a": 1}, '{"a": 1}'), (["x", "y"], '["x", "y"]')]
    )
    def test_any_other_value(self, call, given, content):
        assert call({"inputs": given, "parameters": {"debug": True}})["messages"][1:] == chat(content)

    def test_a_long_context_leaves_the_question(self, call):
        reply = call({"inputs": {"context": PROSE, "question": "Why?"}, "parameters": {"debug": True}})
        assert re.fullmatch(rf"Context:\n{re.escape(PROSE[:50])}.*\n\nQuestion: Why\?", reply["messages"][1]["content"])

    def test_false_temperature_and_the_cap(self, call):
        loose = {"do_sample": "false", "debug": "false", "temperature": 5}
        assert call({"inputs": "a", "parameters": loose}) == call({"inputs": "a"})
        assert len(call.model.generate("a", max_new_tokens=9999, ignore_eos=True).token_ids) == 512

    def test_every_eos_and_no_system_role(self, tiny, tmp_path, handler):
        folder = tiny.copy(tiny.adapter("plain"), tmp_path / "a")
        (folder / "generation_config.json").write_text('{"eos_token_id": [77, 88]}')
        refuses = "{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        (folder / "chat_template.jinja").write_text(
            "{% for m in messages %}" + refuses + "[{{ m.content }}]{% endfor %}"
        )
        model = handler("grounded-qa", folder).model
        assert [model.generate("Hi", logit_bias={token: 100}).token_ids for token in (77, 88)] == [[77], [88]]
        assert model.prepare("Hi").prompt.text == f"[{QA}\n\nHi]"

    def test_an_empty_path_is_the_hosts_folder(self, tiny, monkeypatch):
        monkeypatch.setattr("budwood.endpoints.handler.HOSTED_FOLDER", str(tiny.base()))
        assert budwood.EndpointHandler("", recipe="grounded-qa").model.name == str(tiny.base())


def test_guarded_prints_a_prompt_file_as_it_is(tiny, tmp_path, expected):
    (path := tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    arguments = (
        "run",
        tiny.adapter("plain"),
        "--recipe",
        "guarded",
        "--safety",
        "none",
        "--quantize",
        "none",
        "--prompt-file",
        path,
    )
    done = run(*arguments, "--no-do-sample", "--max-new-tokens", 12)
    assert done.stdout == "one\ntwo\n" + expected(make_tokenizer()("one\ntwo\n").input_ids) + "\n"
    assert "12 tokens in" in done.stderr
    assert run(*arguments).stdout == run(*arguments).stdout != run(*arguments, "--seed", 1).stdout
