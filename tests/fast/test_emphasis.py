import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdtriton.client import InvalidRequestError
from sdtriton.pipeline.text.emphasis import read_emphasis


@pytest.mark.parametrize(
    ("prompt", "sections"),
    [
        ("a (red) [big] cat", [[("a ", 1), ("red", 1.1), (" ", 1), ("big", 1 / 1.1), (" cat", 1)]]),
        ("((a) b: 1.5 )", [[("a", 1.65), (" b", 1.5)]]),
        ("(a:-.5)(b:0)", [[("a", -0.5), ("b", 0)]]),
        ("(left open", [[("left open", 1.1)]]),
        (r"\(as is\) 3:1) ] \x", [[(r"(as is) 3:1) ] \x", 1)]]),
        ("(16:9 frame)(a:1.2.3)", [[("16:9 framea:1.2.3", 1.1)]]),
        ("(a BREAK b) BREAKFAST", [[("a ", 1.1)], [(" b", 1.1), (" BREAKFAST", 1)]]),
        ("", [[]]),
    ],
)
def test_weights_and_breaks(prompt, sections):
    expected = [[(text, pytest.approx(weight)) for text, weight in section] for section in sections]
    assert read_emphasis("prompt", prompt) == expected


@pytest.mark.parametrize(
    ("prompt", "words"),
    [("(" * 10_000, "at most 100 deep"), ("(a:101)", "weights from"), (f"(a:{'9' * 999})", "weights")],
)
def test_the_limits(prompt, words):
    with pytest.raises(InvalidRequestError, match=words):
        read_emphasis("prompt", prompt)


@given(st.text("ab ()[]:.\\é\n", max_size=40))
def test_no_word_is_lost(prompt):
    (phrases,) = read_emphasis("prompt", prompt)
    assert [c for text, _ in phrases for c in text if c.isalpha()] == [c for c in prompt if c.isalpha()]


def test_chunks_and_their_weights(demo):
    tokenizer = demo.tokenizer

    def ids(prompt):
        return tokenizer.tokenize({"prompt": prompt})["token_ids"][0, 0]

    arrays = tokenizer.tokenize({"negative_prompt": "", "prompt": "a (red:2) BREAK [blue]"}, "a1111")
    assert np.array_equal(arrays["token_ids"], [[ids(""), ids("")], [ids("a red"), ids("blue")]])
    assert arrays["token_weights"][1, :, :4].ravel() == pytest.approx([1, 1, 2, 1, 1, 1 / 1.1, 1, 1])
    assert "token_weights" not in tokenizer.tokenize({"prompt": "a (red:2)"})
