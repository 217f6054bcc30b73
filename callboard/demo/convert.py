"""Turns Granite's published files into the 8-bit GGUF file that llama.cpp reads, without torch."""

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Tensor = NDArray[Any]

QUANTISED = gguf.GGMLQuantizationType.Q8_0
ROWS_AT_ONCE = 1024

GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "output_linear": "ffn_down",
}


def convert(source: Path, target: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    # Published as a hybrid, but every layer is plain attention, which llama.cpp calls "granite".
    with closing(gguf.GGUFWriter(target, "granite")) as writer:
        _add_shape(writer, config)
        _add_tokenizer(writer, config, json.loads((source / "tokenizer.json").read_bytes()))
        writer.add_chat_template((source / "chat_template.jinja").read_text("utf-8"))
        for published_name, published in _read_safetensors(source / "model.safetensors"):
            for name, tensor in _rearrange(published_name, published, config):
                if tensor.ndim == 1:
                    writer.add_tensor(f"{name}.weight", _widen(tensor))
                else:
                    writer.add_tensor(f"{name}.weight", _quantise(tensor), raw_dtype=QUANTISED)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def _add_tokenizer(writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    texts = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * config["vocab_size"]
    for token in tokenizer["added_tokens"]:
        texts[token["id"]] = token["content"]
        kinds[token["id"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("dbrx")  # llama.cpp's name for the way in which Granite splits words.
    writer.add_token_list([texts[number] for number in range(len(kinds))])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_add_bos_token(False)


def _read_safetensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Each tensor as the bits of its bfloat16 values, for which numpy has no type."""
    with path.open("rb") as file:
        body = 8 + int.from_bytes(file.read(8), "little")
        if body > path.stat().st_size:
            raise ValueError(f"{path.name} is not a safetensors file")
        index = json.loads(file.read(body - 8))
        index.pop("__metadata__", None)
        for name, entry in index.items():
            if entry["dtype"] != "BF16":
                raise ValueError(f"{name} is {entry['dtype']}, not BF16")
            start, end = entry["data_offsets"]
            file.seek(body + start)
            yield name, np.frombuffer(file.read(end - start), "<u2").reshape(entry["shape"])


def _rearrange(name: str, tensor: Tensor, config: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """What llama.cpp expects in place of a tensor such as `model.layers.3.self_attn.q_proj.weight`."""
    path = name.split(".")
    block = f"blk.{path[2]}." if path[1] == "layers" else ""
    match path[-2]:
        case "input_linear":
            gate, up = np.split(tensor, 2)
            yield f"{block}ffn_gate", gate
            yield f"{block}ffn_up", up
        case "q_proj":
            yield f"{block}attn_q", _interleave(tensor, config["num_attention_heads"])
        case "k_proj":
            yield f"{block}attn_k", _interleave(tensor, config["num_key_value_heads"])
        case part:
            yield block + GGUF_NAMES[part], tensor


def _interleave(tensor: Tensor, heads: int) -> Tensor:
    """The published model rotates the two halves of each head together; llama.cpp rotates neighbours."""
    halves = tensor.reshape(heads, 2, -1, tensor.shape[-1])
    return halves.transpose(0, 2, 1, 3).reshape(tensor.shape)


def _widen(bits: Tensor) -> Tensor:
    """A bfloat16 is the upper half of a float32."""
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _quantise(bits: Tensor) -> Tensor:
    # In slices, since the embeddings alone would take 400 MB as float32.
    slices = (bits[row : row + ROWS_AT_ONCE] for row in range(0, len(bits), ROWS_AT_ONCE))
    return np.concatenate([gguf.quantize(_widen(rows), QUANTISED) for rows in slices])
