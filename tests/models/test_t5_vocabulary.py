"""T5's real vocabulary, which FLUX.1 and SD 3 share with FLAN-T5."""

import shutil

import transformers

from support.in_process import load_in_process
from support.tiny_transformers import tiny_transformer

PROMPTS = [
    "",
    " ",
    "a  red circle ",
    'A sign: "Café №5"',
    "日本の猫 🐈",
    "two\nlines",
    "a</s>b <extra_id_0>",
    "cat " * 511,
]


def test_prompts_get_the_tokens_that_diffusers_gives_them(made_once, tmp_path):
    folder = shutil.copytree(tiny_transformer("flux-dev", made_once), tmp_path / "model")
    shutil.rmtree(folder / "tokenizer_2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
    tokenizer.save_pretrained(folder / "tokenizer_2")
    pipeline = load_in_process(folder)
    for prompt in PROMPTS:
        expected = tokenizer(prompt, padding="max_length", max_length=512, truncation=True).input_ids
        assert pipeline.job(prompt).token_ids[0, 0, -512:].tolist() == expected, prompt
