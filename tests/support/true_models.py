"""The real models' configs and tensor names, from the test data, with no weights or random ones."""

import json
import math
import shutil

import yaml


def copy_configs(test_data, name, folder):
    shutil.copytree(test_data / "architectures" / name, folder, copy_function=shutil.copyfile)
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    for tokenizer in folder.glob("tokenizer*"):
        for file in ("vocab.json", "merges.txt"):
            shutil.copyfile(test_data / "architectures/clip-tokenizer" / file, tokenizer / file)
    return folder


def true_shapes(test_data, name):
    """Of the plain model. The lists also have the tensors that mark its variants."""
    text = (test_data / "checkpoint-keys" / f"{name}.yaml").read_text()
    components = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["components"]
    return {
        key: facts["shape"]
        for component, tensors in components.items()
        for key, facts in tensors.items()
        if component != "ema" and not key.startswith(("v_pred", "ztsnr", "edm_"))
    }


def write_checkpoint(path, shapes, values=None, metadata=None):
    """In fp16, a tensor at a time. Without `values` it is a sparse file of zeros, which takes no disk."""
    header, end = {}, 0
    for key, shape in shapes.items():
        header[key] = {"dtype": "F16", "shape": list(shape), "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    if metadata:
        header["__metadata__"] = metadata
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key, shape in shapes.items() if values else ():
            file.write(values(key, shape).astype("<f2").tobytes())
        file.truncate(8 + len(text) + end)
    return path


def copy_transformer_configs(test_data, name, folder):
    """They have no vocabularies. FLUX.1's transformer is diffusers' default, and its other parts are the others'."""
    root = test_data / "transformers"
    if name != "flux1-dev":
        shutil.copytree(root / name, folder, copy_function=shutil.copyfile)
        for path in (folder, *folder.iterdir()):
            path.chmod(0o755)
        return folder
    borrowed = {
        "text_encoder": "sd35-medium/text_encoder",
        "text_encoder_2": "sd35-medium/text_encoder_3",
        "vae": "z-image-turbo/vae",
        "scheduler": "flux2-klein-4b/scheduler",
    }
    for part, origin in borrowed.items():
        shutil.copytree(root / origin, folder / part, copy_function=shutil.copyfile)
        (folder / part).chmod(0o755)
    (folder / "transformer").mkdir()
    (folder / "transformer/config.json").write_text(json.dumps({"guidance_embeds": True}))
    index = {
        "_class_name": "FluxPipeline",
        "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        "text_encoder": ["transformers", "CLIPTextModel"],
        "text_encoder_2": ["transformers", "T5EncoderModel"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "tokenizer_2": ["transformers", "T5TokenizerFast"],
        "transformer": ["diffusers", "FluxTransformer2DModel"],
        "vae": ["diffusers", "AutoencoderKL"],
    }
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder
