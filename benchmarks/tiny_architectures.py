"""A tiny model of any architecture in transformers, made by shrinking its default config."""

import dataclasses
import re
from typing import Any

import torch
import transformers

LAYERS, WIDTH, VOCABULARY = 4, 64, 320  # there are as many heads and experts as layers
_MOST_PARAMETERS = 150_000_000
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    WIDTH: "hidden_size n_embd d_model dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim "
    "out_hidden_size lru_width attention_hidden_size input_embedding_size output_embedding_size projection_dim",
    96: "intermediate_size ffn_dim n_inner d_inner dff d_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff "
    "intermediate_size_mlp dense_intermediate_size mlp_dim feed_forward_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank expert_intermediate_size",
    16: "head_dim d_head dim_head kv_channels kv_lora_rank v_head_dim global_head_dim linear_key_head_dim "
    "linear_value_head_dim linear_head_dim index_head_dim hidden_size_per_layer_input attention_head_size "
    "mamba_chunk_size chunk_size mamba_d_state ssm_state_size state_size mamba_d_head mamba_head_dim qk_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_blocks "
    "num_decoder_layers num_encoder_layers num_attention_heads n_head n_heads num_heads attention_heads "
    "decoder_attention_heads encoder_attention_heads num_key_value_heads linear_num_key_heads linear_num_value_heads "
    "linear_num_heads index_n_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "num_decoder_attention_heads",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_NEEDED = ("num_experts_per_tok", "num_key_value_heads", "head_dim", "n_routed_experts")  # though None by default
_RANDOM = re.compile(r"dropout|pdrop|layerdrop|drop_rate|jitter")

# What shrinking alone gets wrong, and what a default config leaves unset. A dot leads into a nested config.
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_SPECIAL: dict[str, dict[str, Any]] = {
    "blt": {
        "encoder_hash_byte_group_vocab": 64,
        "encoder_config.hidden_size_global": WIDTH,
        "decoder_config.hidden_size_global": WIDTH,
    },
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        "vision_config.adapter_in_dim": WIDTH,
        "vision_config.adapter_out_dim": WIDTH,
        "audio_config.adapter_input_size": WIDTH,
        "audio_config.adapter_out_dim": WIDTH,
        "audio_config.downsample_hidden_size": 8,
    },
    "emu3": {
        "vocabulary_map": {"<|extra_200|>": 300, "<image>": 301},
        "vq_config.base_channels": 32,
        "vq_config.codebook_size": 16,
    },
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_n_heads": 8, "mamba_d_head": 16},
    "gemma4_assistant": {"text_config.hidden_size_per_layer_input": 0, "text_config.vocab_size_per_layer_input": 0},
    "gpt_neo": {"num_layers": LAYERS, "attention_types": [[["global", "local"], 2]], "window_size": 16},
    "inkling2_loop_text": {"unpadded_vocab_size": 300},
    "inkling2_text": {"unpadded_vocab_size": 300},
    "kolibri1_1": {
        "num_hidden_layers": LAYERS,
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "index_num_heads": 1,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 2, 1],
    },
    "lfm2": {"num_hidden_layers": LAYERS, "layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"num_hidden_layers": LAYERS, "layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"hidden_size": WIDTH, "num_heads": 8, "head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "paddleocr_vl": {
        "text_config.rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    },
    "qwen4_exp": {f"text_config.{name}": value for name, value in _INDEXER.items()},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS, "local_attn_chunk_length": 128},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "num_hidden_layers": LAYERS,
        "attention_hidden_size": 2 * WIDTH,
    },
    "zaya": {"num_experts_per_tok": 1},
}
_NO_INPUTS_BY_LAYER = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_NO_VALID_DEFAULT = {"gemma4_assistant": {"text_config": _NO_INPUTS_BY_LAYER}}


def tiny_model(model_type: str) -> Any:
    kind = transformers.CONFIG_MAPPING[model_type]
    default = kind(**_NO_VALID_DEFAULT.get(model_type, {}))
    config = kind(**_shrunk(kind, _SPECIAL.get(model_type, {}), default))
    _shrink_rotary_sections(config.get_text_config(decoder=True))
    with_images = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto: Any = transformers.AutoModelForImageTextToText if kind in with_images else transformers.AutoModelForCausalLM
    if model_type.startswith("musicgen"):  # published whole, though only its decoder is a causal model
        auto = transformers.AutoModelForTextToWaveform
    with torch.device("meta"):
        if (size := sum(each.numel() for each in auto.from_config(config).parameters())) > _MOST_PARAMETERS:
            raise ValueError(f"its config does not shrink below {size:,} parameters")
    torch.manual_seed(0)
    return auto.from_config(config, dtype=torch.float32)


def _shrunk(kind: Any, special: dict[str, Any], default: Any) -> dict[str, Any]:
    """Return the arguments for a small config. What is left out is derived anew, such as the kind of each layer."""
    arguments: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            inner = {key.removeprefix(f"{name}."): each for key, each in special.items() if key.startswith(f"{name}.")}
            arguments[name] = type(value)(**_shrunk(type(value), inner, value))
        elif name in _SIZE_OF and (type(value) is int or (value is None and name in _NEEDED)):
            arguments[name] = _SIZE_OF[name]
        elif _RANDOM.search(name) and isinstance(value, float):
            arguments[name] = 0.0
        elif re.fullmatch("(pad|bos|eos|decoder_start)_token_id", name) and value is not None:
            arguments[name] = VOCABULARY - 1 if name.startswith("pad") else 256
        elif name == "is_decoder":
            arguments[name] = True
        elif isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", None) > LAYERS:
            arguments[name] = _one_of_each_kind(value)
    return arguments | {name: value for name, value in special.items() if "." not in name}


def _shrink_rotary_sections(config: Any) -> None:
    """Divide the rotary frequencies among time, height and width, where a model does that."""
    rotary = getattr(config, "rope_parameters", None) or {}
    if "rope_type" in rotary and "mrope_section" in (config.ignore_keys_at_rope_validation or ()):
        quarter = int(WIDTH // LAYERS * rotary.get("partial_rotary_factor", 1)) // 8
        rotary["mrope_section"] = [quarter, quarter, 2 * quarter]


def _one_of_each_kind(layers: list[Any]) -> list[Any]:
    kinds = [each for place, each in enumerate(layers) if each not in layers[:place]]
    return ([kinds[0]] * LAYERS + kinds)[-LAYERS:]
