"""Tiny random models that see, laid out as the published ones are, and pictures to show them."""

import io
import json

from PIL import Image

from modelyard.chat.pictures import data_url, picture_part
from tests import tiny

FAMILIES = ("idefics3", "qwen3_vl", "qwen3_5", "gemma3")
RELATIVES = {"smolvlm": "idefics3", "qwen3_vl_moe": "qwen3_vl", "qwen3_5_moe": "qwen3_5"}
"""More families, each with the one that it sees like."""

_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
_TOKENS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILE_TOKENS],
    "qwen3_vl": _QWEN_TOKENS,
    "qwen3_5": _QWEN_TOKENS,
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
}
_WRITTEN = {"idefics3": "<image>", "gemma3": "<start_of_image>"}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}PICTURE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def png(colour="red", size=(64, 48)):
    """A picture in one colour, with a black corner that shows which way up it is."""
    picture, file = Image.new("RGB", size, colour), io.BytesIO()
    picture.paste("black", (0, 0, size[0] // 4, size[1] // 4))
    picture.save(file, "PNG")
    return file.getvalue()


def asking(text, *pictures):
    """A user's message: the pictures, each a file's bytes or a URL, and then the text."""
    urls = [data_url(one) if isinstance(one, bytes) else one for one in pictures]
    return {"role": "user", "content": [*map(picture_part, urls), {"type": "text", "text": text}]}


def write_seeing_model(folder, family, **text_config):
    import torch
    import transformers
    from tokenizers import Tokenizer

    model_type, family = family, RELATIVES.get(family, family)
    if model_type.endswith("_moe"):
        text_config |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    written = _WRITTEN.get(family, "<|vision_start|><|image_pad|><|vision_end|>")
    names = dict(zip(("image_token", "boi_token", "eoi_token"), _TOKENS["gemma3"], strict=True))
    tiny.write_tokenizer(folder, _TEMPLATE.replace("PICTURE", written), **names if family == "gemma3" else {})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(_TOKENS[family])
    tokenizer.save(str(folder / "tokenizer.json"))

    ids = [tokenizer.token_to_id(token) for token in _TOKENS[family]]
    config, processor = _settings(family, ids)
    config["text_config"] = {
        "vocab_size": tiny.VOCABULARY + 32,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 2048,
        "initializer_range": 0.2,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
        **config["text_config"],
        **text_config,
    }
    config["vision_config"] |= {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.2}
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(model_type, **config)
    )
    if family == "gemma3":  # it starts as zeros, with which every picture would look the same
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.2)
    model.save_pretrained(folder)
    processor |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def _settings(family, ids):
    """The model's configuration and its image processor's."""
    tower = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    if family == "idefics3":
        config = {"text_config": {"model_type": "llama"}, "vision_config": tower, "image_token_id": ids[0]}
        return config | {"scale_factor": 2, "pad_token_id": 2}, {
            "image_processor_type": "Idefics3ImageProcessor",
            "processor_class": "Idefics3Processor",
            "max_image_size": {"longest_edge": 32},
            "size": {"longest_edge": 128},
            "resample": 1,
        }
    if family == "gemma3":
        text = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
        config = dict(zip(("image_token_index", "boi_token_index", "eoi_token_index"), ids, strict=True))
        tower["vision_use_head"] = False
        return config | {"text_config": text, "vision_config": tower, "mm_tokens_per_image": 4}, {
            "image_processor_type": "Gemma3ImageProcessor",
            "processor_class": "Gemma3Processor",
            "size": {"height": 32, "width": 32},
            "resample": 2,
        }
    names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    tower = {
        "depth": 2,
        "num_heads": 2,
        "patch_size": 8,
        "out_hidden_size": 64,
        "num_position_embeddings": 16,
    }
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
    if family == "qwen3_vl":
        tower["deepstack_visual_indexes"] = [0]
        text = {"rope_parameters": rope | {"mrope_section": [6, 5, 5]}}
    else:
        text = {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "rope_parameters": rope | {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
        }
    return dict(zip(names, ids, strict=True)) | {"text_config": text, "vision_config": tower}, {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 32**2, "longest_edge": 128**2},
        "patch_size": 8,
        "merge_size": 2,
        "temporal_patch_size": 2,
    }


def own_processor(folder):
    """The family's whole processor, with the settings saved in `folder`. Qwen's part for videos needs torchvision."""
    import transformers

    settings = json.loads((folder / "preprocessor_config.json").read_text())
    kind = getattr(transformers, settings["processor_class"])
    name = settings["image_processor_type"].removesuffix("Fast") + "Pil"
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    outer = json.loads((folder / "processor_config.json").read_text())
    del outer["processor_class"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pictures = getattr(transformers, name).from_pretrained(folder)
    return lenient(pictures, tokenizer, chat_template=tokenizer.chat_template, **outer)


def own_inputs(folder, messages, pictures, add_generation_prompt=True):
    def part(given):
        return {"type": "image"} if given["type"] == "image_url" else given

    turns = [
        turn if isinstance(turn["content"], str) else turn | {"content": list(map(part, turn["content"]))}
        for turn in messages
    ]
    processor = own_processor(folder)
    text = processor.tokenizer.apply_chat_template(
        turns, tokenize=False, add_generation_prompt=add_generation_prompt
    )
    return processor(
        text=text, images=[pictures] if pictures else None, add_special_tokens=False, return_tensors="pt"
    )
