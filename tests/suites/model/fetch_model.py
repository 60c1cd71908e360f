"""Downloads SmolLM2-135M-Instruct and writes it as an 8-bit GGUF file.

llama.cpp's own converter needs PyTorch, a far larger download than the model.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTIZATION = gguf.GGMLQuantizationType.Q8_0

Tensor = NDArray[np.float32]


def add_architecture_metadata(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_tokenizer_metadata(writer: gguf.GGUFWriter, tokenizer: dict[str, Any]) -> None:
    token_ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(token_ids, key=token_ids.get)
    control_tokens = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list(tokens)
    token_types = [gguf.TokenType.CONTROL if token in control_tokens else gguf.TokenType.NORMAL for token in tokens]
    writer.add_token_types(token_types)
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])


def read_tensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    """Reads a safetensors file of bfloat16, which NumPy lacks: each value is the upper half of a float32."""
    content = memoryview(file.read_bytes())
    header_end = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(bytes(content[8:header_end])), content[header_end:]
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise ValueError(f"{name} is {entry['dtype']}, not BF16")
        upper_bits = np.frombuffer(data[slice(*entry["data_offsets"])], "<u2")
        yield name, (upper_bits.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


def interleave_rotary_halves(weights: Tensor, head_count: int) -> Tensor:
    """Transformers rotates each head's two halves against each other; llama.cpp rotates neighbouring rows."""
    return weights.reshape(head_count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def main(output: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        config_file, tokenizer_file, weights_file = (
            Path(hf_hub_download(REPOSITORY, name, local_dir=directory))
            for name in ("config.json", "tokenizer.json", "model.safetensors")
        )
        config = json.loads(config_file.read_bytes())
        writer = gguf.GGUFWriter(output, "llama")
        add_architecture_metadata(writer, config)
        add_tokenizer_metadata(writer, json.loads(tokenizer_file.read_bytes()))
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
        rotary_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
        for name, weights in read_tensors(weights_file):
            if head_count := rotary_heads.get(name.split(".")[-2]):
                weights = interleave_rotary_halves(weights, head_count)
            gguf_name = names.get_name(name, try_suffixes=(".weight",))
            if gguf_name is None:
                raise ValueError(f"{name} has no GGUF name")
            if weights.ndim == 2:
                writer.add_tensor(gguf_name, gguf.quantize(weights, QUANTIZATION), raw_dtype=QUANTIZATION)
            else:
                writer.add_tensor(gguf_name, weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
