import asyncio
import gc
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.commands import paused, wait_until
from support.real import chat

import budwood

LONG = {"max_new_tokens": 900, "ignore_eos": True}
SHORT = {"max_new_tokens": 8, "ignore_eos": True}


def test_every_form_gives_the_same_text(model):
    options = {"adapter": "one", "temperature": 1, "seed": 3, **SHORT}
    expected = model.generate(chat("a"), **options)

    async def use():
        pieces = [piece.text async for piece in model.astream(chat("a"), **options)]
        results = [await model.agenerate(chat("a"), **options), *await model.agenerate_many([chat("a")], **options)]
        return ["".join(pieces), *(result.text for result in results)]

    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(lambda _: model.generate(chat("a"), **options).text, range(16)))
    streamed = "".join(piece.text for piece in model.stream(expected.prompt_token_ids, **options))
    assert {streamed, *threaded, *asyncio.run(use())} == {expected.text}


def test_requests_of_different_adapters_share_steps(model):
    before = model.engine.steps
    with paused(model):
        streams = [model.stream("a", adapter=name, **SHORT) for name in ("one", "two", "base") * 10]
    assert len({stream.result().text for stream in streams}) == 3
    assert model.engine.steps - before <= 9


def test_a_long_prompt_lets_others_through(model):
    with paused(model):
        long, short = (
            model.stream(list(range(5, 700)) + [9] * 300, max_new_tokens=1),
            model.stream("b", max_new_tokens=1),
        )
    short.result(), long.result()
    assert short._mailbox.first_at < long._mailbox.first_at


def test_dropping_a_stream_cancels_it(model):
    before = model.engine.steps
    with paused(model):
        model.stream("a", **LONG)
    model.generate("a", max_new_tokens=3)
    wait_until(lambda: not model.engine.scheduler.running)
    assert model.engine.steps - before < 9 and model.statistics().kv_pages_in_use == 0


def test_closing_and_dropping_a_model(tiny):
    threads = threading.active_count()
    model = budwood.load(tiny.base())
    streams = [model.stream("a", **LONG) for _ in range(200)]
    model.close()
    for attempt in (streams[-1].result, lambda: model.generate("a")):
        with pytest.raises(budwood.EngineError, match="closed"):
            attempt()
    assert budwood.load(tiny.base()).stream("a", **SHORT).result().token_ids
    gc.collect()
    assert threading.active_count() <= threads


def test_defaults_and_their_exceptions(model):
    def settings(**options):
        return model.prepare("a", **options).task.settings

    assert (settings().do_sample, settings().top_k, settings().max_new_tokens) == (False, 50, 1022)
    assert settings(temperature=0.5).do_sample
    assert (
        not settings(temperature=0.5, do_sample=False).do_sample
        and not settings(temperature=0, do_sample=True).do_sample
    )


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ("a\ud800", {}, "surrogate"),
        ("word " * 2000, {}, "room for 1023"),
        ("w" * 3_000_000, {}, "3000000 characters"),
        ([1, 700], {}, "token id 700"),
        ([-1], {}, "negative"),
        ([1.5], {}, "An input is"),
        ({"a": 1}, {}, "An input is"),
        ([{"role": "im_end", "content": "a"}], {}, "role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "only text"),
        ("a", {"max_new_tokens": 1023}, "room for 1022"),
        ("a", {"max_tokens": 5}, "Did you mean 'max_new_tokens'"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_k": 1.5}, "whole number"),
        ("a", {"top_k": True}, "whole number"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"num_return_sequences": 2}, "needs sampling"),
        ("a", {"regex": "a", "choice": ["a"]}, "only one"),
        ("a", {"adapter": "on"}, "Did you mean 'one'"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_requests(model, given, options, cause):
    with pytest.raises(budwood.RequestError, match=cause):
        model.generate(given, **options)


def test_replacing_an_adapter(tiny, model):
    prompt = list(range(5, 105))
    old, new = (model.generate(prompt, adapter=name, **SHORT).text for name in ("one", "two"))
    model.add_adapter("swapped", tiny.adapter("plain"))
    with paused(model):
        running = model.stream(prompt, adapter="swapped", **SHORT)
        model.add_adapter("swapped", tiny.adapter("dora"))
    with pytest.raises(budwood.LoadError):
        model.add_adapter("swapped", tiny.adapter("plain", "gpt2"))
    assert (running.result().text, model.generate(prompt, adapter="swapped", **SHORT).text) == (old, new)
    model.remove_adapter("swapped")
    with pytest.raises(budwood.UnknownAdapterError):
        model.generate("a", adapter="swapped")


def test_an_adapter_folder(tiny, model, tmp_path):
    one, two = (model.generate("a", adapter=name, **SHORT).text for name in ("one", "two"))
    folder, outside = tmp_path / "adapters", tiny.copy(tiny.adapter("plain"), tmp_path / "outside")
    for name in "abc":
        tiny.copy(outside, folder / name)
    (folder / "link").symlink_to(outside)
    room = int(2.5 * model.adapters.get("one").adapter.nbytes)
    with budwood.load(tiny.base(), quantize="none", adapter_dir=folder, adapter_memory=room) as served:

        def text(name):
            return served.generate("a", adapter=name, **SHORT).text

        assert served.adapters.nbytes == 0
        assert [text(name) for name in "abac"] == [one] * 4
        assert [bool(served.adapters.ready(name)) for name in "abc"] == [True, False, True]
        tiny.copy(tiny.adapter("dora"), folder / "late")
        shutil.copytree(tiny.adapter("dora"), folder / "a", dirs_exist_ok=True)
        assert text("late") == text("a") == two
        (folder / "a" / "adapter_model.safetensors").write_bytes(b"half")
        assert text("a") == two
        tiny.copy(tiny.adapter("dora"), folder / "dummy")
        assert text("dummy") == two != text("tgi")
        shutil.rmtree(folder / "dummy")
        shutil.rmtree(folder / "a")
        for name in ("a", "link", "../outside", str(outside), "b/../b", "..", ".", "", "b\0", "x" * 5000, "owner/repo"):
            with pytest.raises(budwood.UnknownAdapterError, match="b, c, late"):
                text(name)


def test_max_length_counts_the_prompt_and_gives_way_to_max_new_tokens(model):
    lengths = [
        len(model.generate([1, 9], ignore_eos=True, max_length=7, **more).token_ids)
        for more in ({}, {"max_new_tokens": 8})
    ]
    assert lengths == [5, 8]
    with pytest.raises(budwood.RequestError, match="max_length is 2"):
        model.generate([1, 9], max_length=2)


def test_each_of_many_inputs_gets_its_own_seed(model):
    assert len({result.text for result in model.generate_many(["a"] * 4, temperature=1, **SHORT)}) == 4


FORKS = """
import os, sys, budwood
model = budwood.load(sys.argv[1])
expected = model.generate("a", max_new_tokens=3).text
streams = [model.stream("a", max_new_tokens=900, num_beams=30, ignore_eos=True) for _ in range(2)]
if not os.fork():
    for use in (lambda: model.generate("a"), lambda: model.logits([1]), streams[0].result, lambda: next(streams[1])):
        try:
            use()
        except budwood.EngineError as error:
            print(error)
    model.close()
    print(budwood.load(sys.argv[1]).generate("a", max_new_tokens=3).text == expected)
    sys.exit()
os.wait()
print(model.generate("a", max_new_tokens=3).text == expected)
"""


def test_a_forked_child_is_told_to_load_its_own(tiny):
    done = subprocess.run([sys.executable, "-c", FORKS, tiny.base()], capture_output=True, text=True, timeout=120)
    *errors, in_child, in_parent = done.stdout.splitlines()
    assert (len(errors), in_child, in_parent) == (4, "True", "True"), done.stderr
    assert all("before the process forked" in error for error in errors)
