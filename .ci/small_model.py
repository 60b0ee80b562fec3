# /// script
# dependencies = ["gguf", "huggingface-hub", "ml-dtypes", "safetensors"]
# ///
"""Converts SmolLM2-135M-Instruct (Hugging Face, Apache-2.0) to a file that llama-server loads."""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 - gives numpy the checkpoint's bfloat16
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "rope_freq_base": "rope_theta",
}


def fetch(name):
    return Path(hf_hub_download(MODEL, name))


def write_tokenizer(writer):
    fetch("tokenizer_config.json")  # for its chat template
    vocabulary = gguf.BpeVocab(fetch("tokenizer.json").parent)
    tokens = [token for token, _, _ in vocabulary.all_tokens()]
    control = {t["id"] for t in json.loads(fetch("tokenizer.json").read_bytes())["added_tokens"]}
    kinds = (gguf.TokenType.NORMAL, gguf.TokenType.CONTROL)
    writer.add_tokenizer_model(vocabulary.tokenizer_model)
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds[index in control] for index in range(len(tokens))])
    gguf.SpecialVocab(fetch("config.json").parent, load_merges=True).add_to_gguf(writer)


def write_weights(writer, config):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head = config["hidden_size"] // config["num_attention_heads"]
    # Rotary embeddings pair row i with row i + head/2 in the checkpoint, and with i + 1 in GGUF.
    paired = np.arange(head).reshape(2, -1).T.ravel()
    with safe_open(fetch("model.safetensors"), "numpy") as checkpoint:
        for name in checkpoint.keys():  # noqa: SIM118 - it is no dict
            tensor = checkpoint.get_tensor(name).astype(np.float32)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                tensor = tensor[np.add.outer(range(0, len(tensor), head), paired).ravel()]
            stored = tensor.astype(np.float16) if tensor.ndim == 2 else tensor
            writer.add_tensor(names[name.removesuffix(".weight")] + ".weight", stored)


def main(target):
    config = json.loads(fetch("config.json").read_bytes())
    writer = gguf.GGUFWriter(f"{target}.part", "llama")
    for field, key in SHAPE.items():
        getattr(writer, f"add_{field}")(config[key])
    write_tokenizer(writer)
    write_weights(writer, config)
    for part in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{part}_to_file")()
    writer.close()
    Path(f"{target}.part").rename(target)


if __name__ == "__main__":
    main(sys.argv[1])
