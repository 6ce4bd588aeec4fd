"""Textual inversions, as each trainer saves them."""

import pytest
import safetensors.torch
import torch
from torch import nn

from sdtriton.export.errors import ExportError
from sdtriton.export.sources import SourceOptions, open_source
from sdtriton.export.sources.adapters.vocabulary import load_vocabulary
from sdtriton.export.tracing.graphs import load_component
from support.families import build_embedding, build_family
from support.in_process import load_in_process

VECTORS = torch.arange(64.0).reshape(2, 32) / 64
LAYER = "lora_te_text_model_encoder_layers_0_self_attn_q_proj"
LORA = {f"{LAYER}.lora_down.weight": torch.zeros(2, 32), f"{LAYER}.lora_up.weight": torch.zeros(32, 2)}


@pytest.fixture
def save(tmp_path):
    def write(name, tensors):
        path = tmp_path / f"{name}.safetensors"
        safetensors.torch.save_file({key: tensor.clone() for key, tensor in tensors.items()}, path)
        return path

    return write


def vocabulary(**source_options):
    return load_vocabulary(open_source("demo", SourceOptions(**source_options)), "text_encoder")


def test_an_embeddings_word(save):
    def words(name, tensors, word=None):
        return vocabulary(embeddings=((save(name, tensors), word),)).words

    assert words("learned_embeds", {"<toy>": VECTORS[0]}) == ["<toy>"]
    assert words("EasyNegative", {"emb_params": VECTORS}) == ["EasyNegative"]
    assert words("one-trainer", {"emp_params": VECTORS}) == ["one-trainer"]
    assert words("red", {"emb_params": VECTORS}, "my-red") == ["my-red"]
    with pytest.raises(ExportError, match="already knows the word 'red'"):
        words("red", {"emb_params": VECTORS})
    with pytest.raises(ExportError, match="another family"):
        words("xl", {"clip_l": VECTORS, "clip_g": VECTORS})
    with pytest.raises(ExportError, match="output embeddings"):
        words("out", {"emp_params": VECTORS, "emp_params_out": VECTORS})


def test_an_original_textual_inversion(tmp_path):
    path = tmp_path / "embeddings_gs-500.pt"
    trained = nn.ParameterDict({"*": nn.Parameter(VECTORS)})
    torch.save({"string_to_token": {"*": torch.tensor(265)}, "string_to_param": trained}, path)
    found = vocabulary(embeddings=((path, None),), allow_pickle=True)
    assert found.words == [path.stem] and torch.stack(list(found.new_vectors.values())).equal(VECTORS)


@pytest.mark.parametrize("name", ["string_to_param.*", "emb_params", "clip_l"])
def test_a_loras_bundled_embedding_is_as_one_in_its_own_file(save, name):
    lora, alone = save("lora", LORA | {f"bundle_emb.toy.v2.{name}": VECTORS}), save("toy.v2", {"emb_params": VECTORS})
    states = []
    for source_options in (
        SourceOptions(loras=((lora, 1),)),
        SourceOptions(embeddings=((alone, None),)),
        SourceOptions(),
    ):
        pipeline = load_in_process(source_options=source_options)
        ids = pipeline.tokenizer.tokenize({"prompt": "a toy.v2 circle"})["token_ids"][0]
        states.append(pipeline.engines["text_encoder"].run({"token_ids": torch.from_numpy(ids)})["output"])
    assert states[0].equal(states[1]) and not states[0].equal(states[2])


def test_a_bundled_word_that_is_taken_can_be_changed(save):
    lora = save("lora", LORA | {"bundle_emb.toy.clip_l": VECTORS})
    same, other = save("same", {"toy": VECTORS.half()}), save("other", {"toy": -VECTORS})
    assert vocabulary(loras=((lora, 1),), embeddings=((same, None),)).words == ["toy"]
    with pytest.raises(ExportError, match=r"--embedding lora\.safetensors:WORD"):
        vocabulary(loras=((lora, 1),), embeddings=((other, None),))
    assert vocabulary(loras=((lora, 1),), embeddings=((other, None), (lora, "mine"))).words == ["toy", "mine"]


def test_sdxl_pools_the_words_after_an_embedding(made_once, tmp_path):
    model = made_once("sdxl", lambda folder: build_family("sdxl", folder))
    build_embedding(tmp_path / "toy.safetensors", is_xl=True)
    source_options = SourceOptions(embeddings=((tmp_path / "toy.safetensors", None),))
    pipeline = load_in_process(model, source_options)
    prompts = {"prompt": "toy red circle", "negative_prompt": "toy blue square"}
    ids = torch.from_numpy(pipeline.tokenizer.tokenize(prompts)["token_ids"][:, 0])
    architecture = pipeline.manifest.architecture
    pooled = pipeline.engines["text_encoder"].run({"token_ids": ids})["output"][:, -1, : architecture.pooled_width]
    # Told the true id, CLIP finds the end token itself.
    clip = load_component("text_encoder_2", open_source(str(model), source_options))
    clip.text_model.eos_token_id = architecture.end_token
    torch.testing.assert_close(pooled, clip(ids.chunk(2, dim=1)[1]).text_embeds)
    assert not pooled[0].allclose(pooled[1], atol=0.01)
