"""`[a:b:0.5]` and `[a|b]`, and prompts that would otherwise lose words."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdtriton.client import InvalidRequestError
from sdtriton.export.memory.profiles import plan_profiles
from sdtriton.pipeline.spec.capacity import max_text_chunks
from sdtriton.pipeline.text.editing import EditedPrompt
from support.pictures import TOLERANCE, difference

RED, BLUE = "a red circle", "a blue square"


@pytest.mark.parametrize(
    ("prompt", "by_step"),
    [
        ("a [b:c:0.5] d", ["a b d", "a b d", "a c d", "a c d"]),
        ("[b:c:3]", ["b", "b", "b", "c"]),
        ("a[ b: .25 ]", ["a", "a b", "a b", "a b"]),
        ("[b::1]", ["b", "", "", ""]),
        ("[a|b|]", ["a", "b", "", "a"]),
        ("[[a|b]:(c:1.5):2]", ["a", "b", "(c:1.5)", "(c:1.5)"]),
        ("[(a:1.2)|[b]]", ["(a:1.2)", "[b]"] * 2),
        ("[a:b:1.0][c:d:0]", ["ad"] * 4),
        ("[open [a:b:2]", ["[open a"] * 2 + ["[open b"] * 2),
        *((same, [same] * 4) for same in ("[a] (b:2) a|b 16:9", r"\[a|b\]", "[note: red]", "[a:b", "a]")),
    ],
)
def test_each_steps_prompt(prompt, by_step):
    assert EditedPrompt("prompt", prompt).by_step(4) == by_step


@given(st.text("ab ()[]:\\é\n", max_size=40))
def test_a_prompt_that_edits_nothing_is_unchanged(prompt):
    assert EditedPrompt("prompt", prompt).by_step(2) == [prompt] * 2


@pytest.mark.parametrize(
    ("prompt", "by_call", "scheduler"),
    [
        (f"[{RED}:{BLUE}:0.5]", [RED, RED, BLUE, BLUE], "euler"),
        (f"[{RED}|{BLUE}]", [RED, BLUE, RED, BLUE], "dpmpp_2m"),
        (f"[{RED}:{BLUE}:1]", [RED] * 2 + [BLUE] * 5, "heun"),
    ],
)
def test_it_draws_what_diffusers_does_when_told_each_steps_prompt(demo, oracle, prompt, by_call, scheduler):
    def next_prompt(pipeline, call, timestep, tensors):
        if call + 1 < len(by_call):
            tensors["prompt_embeds"][-1] = oracle.encode_in_chunks(by_call[call + 1], 1)[0]
        return tensors

    request = {"seed": 1, "steps": 4, "scheduler": scheduler, "negative_prompt": "green"}
    changing = {"callback_on_step_end": next_prompt, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    picture = demo.draw(prompt, prompt_syntax="a1111", **request)
    assert difference(picture, oracle.draw(RED, **request, **changing)) <= TOLERANCE
    assert difference(picture, oracle.draw(RED, **request)) > TOLERANCE


def test_the_last_of_4000_characters_counts(demo):
    request = {"seed": 1, "steps": 2, "width": 32, "height": 32}
    start = ("Quixotic jackdaws vex my big sphinx, whenever they fly. " * 80)[:3994]
    assert difference(demo.draw(f"{start} red  ", **request), demo.draw(f"{start} blue ", **request)) > 0


def test_a_prompt_just_within_and_just_past_the_limit(demo):
    assert demo.job("a " * 4050).text_chunks == 54
    with pytest.raises(InvalidRequestError, match=r"negative_prompt must fit in 54 chunks.*4,050 tokens"):
        demo.job(negative_prompt="a " * 4051)
    manifest = demo.manifest
    assert max_text_chunks(replace(manifest, profiles=plan_profiles(manifest.architecture, manifest.limits))) == 20


def test_the_most_versions(demo):
    def alternating(count):
        return demo.job(f"[{'|'.join(map(str, range(count)))}]", prompt_syntax="a1111", steps=200)

    assert alternating(128).prompt_versions[126:130] == [126, 127, 0, 1]
    with pytest.raises(InvalidRequestError, match="at most 128 chunks"):
        alternating(129)


@pytest.mark.parametrize(
    ("prompt", "syntax", "words"),
    [
        ("a cat <lora:fur:0.8>", "plain", "in the input loras"),
        ("a cat AND a dog", "a1111", "can't combine"),
        ("[a|b:0.5]", "a1111", "nest them"),
        ("[a:b:c:0.5]", "a1111", "nest them"),
        ("[" * 101 + "a|b" + "]" * 101, "a1111", "100 deep"),
    ],
)
def test_an_instruction_is_never_drawn_as_words(demo, prompt, syntax, words):
    with pytest.raises(InvalidRequestError, match=words):
        demo.job(prompt, prompt_syntax=syntax)
