"""Tiny random models, with tokenizers and text for them."""

import random
import string

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

# Single characters, which the byte-level tokenizer that transformers imposes on Qwen preserves.
WORDS = list(string.ascii_letters + "012345")
TOKENS = torch.arange(2, 26)[None]
TINY_SETTINGS = {
    "sensitivity_tokens": 128,
    "calibration_tokens": 256,
    "calibration_length": 32,
    "validation_tokens": 64,
    "local_steps": 4,
    "local_batch": 64,
    "steps": 4,
    "batch_size": 2,
    "length": 16,
    "top_k": 8,
    "pass_tokens": 128,
    "checkpoint_steps": 2,
    "precision": "float32",
}
UNTRAINED = {"steps": 0, "local_steps": 0}
ASSIGNMENTS = [
    argument for name, value in TINY_SETTINGS.items() for argument in ("--set", f"{name}={value}")
]

_COMMON_CONFIG = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
_CONFIG_CHANGES = {
    "llama": {"tie_word_embeddings": True, "mlp_bias": True, "attention_bias": True},
    "qwen3_5_text": {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "head_dim": 32,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
    },
    # The logits reach about four times this soft cap before it is applied.
    "gemma2": {"head_dim": 8, "sliding_window": 12, "final_logit_softcapping": 1.0},
    # Each layer has an embedding of its own, and the last two reuse earlier keys and values.
    "gemma4_text": {
        "head_dim": 8,
        "global_head_dim": 16,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 2,
    },
}
_VISION_CONFIG = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
}


def generate_text(word_count=1500):
    """Generate words that mostly follow a fixed cycle, so that a model can learn them."""
    generator = random.Random(0)
    word_index = 0
    pieces = []
    for position in range(word_count):
        if generator.random() < 0.8:
            word_index = (word_index + 7) % len(WORDS)
        else:
            word_index = generator.randrange(len(WORDS))
        pieces.append(WORDS[word_index] + ("\n" if position % 20 == 19 else " "))
    return "".join(pieces)


def generate_tokens():
    """Return the tokens of `generate_text()`, without special tokens."""
    return torch.tensor(create_tokenizer()(generate_text()).input_ids)


def create_tokenizer(words=WORDS, template=None):
    """Create a word tokenizer. `template`, such as "</s> $A", adds special tokens to a text."""
    vocabulary = {word: index for index, word in enumerate(["<unk>", "</s>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if template is not None:
        special_tokens = [("<unk>", 0), ("</s>", 1)]
        tokenizer.post_processor = processors.TemplateProcessing(template, None, special_tokens)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", bos_token="</s>", eos_token="</s>"
    )


def create_model(model_type="llama", **changes):
    torch.manual_seed(0)
    if model_type == "qwen-multimodal":
        text_config = _COMMON_CONFIG | _CONFIG_CHANGES["qwen3_5_text"]
        config = transformers.Qwen3_5Config(text_config=text_config, vision_config=_VISION_CONFIG)
        return transformers.Qwen3_5ForConditionalGeneration(config)
    values = _COMMON_CONFIG | _CONFIG_CHANGES.get(model_type, {}) | changes
    config = transformers.AutoConfig.for_model(model_type, **values)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("proj.bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model.eval()


def save_model(directory, model_type="llama", words=WORDS, template=None, **changes):
    create_model(model_type, **changes).save_pretrained(directory)
    create_tokenizer(words, template).save_pretrained(directory)
    return directory


@torch.no_grad()
def compute_logits(model):
    return model(TOKENS).logits


def load_weights(directory):
    return load_file(directory / "model.safetensors")
