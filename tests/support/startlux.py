"""Tiny StartLux checkpoints, and their right answers: transformers, one whole prompt at a time."""

import re
from string import ascii_uppercase

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from . import checkpoints, media_reference, reference

TEMPERATURES = {"choice": 0.8, "noul": 1.4}  # a score's is left to default
BIAS = [(-1) ** letter * 0.02 * letter + 0.1 for letter in range(26)]
OPENING = (
    "<|im_start|>system\nApply the criterion to the evidence. Choose exactly one listed option. Answer with its letter "
    "only.<|im_end|>\n<|im_start|>user\nEvidence:\n"
)
KINDS = {  # what config.json and decision_config.json say
    "v1": ({}, {"format": "StartLux-Decision-v1"}),
    "autothink": ({}, {"auto_think": {"gate": 0.6}, "letter_bias": BIAS}),
    "instant": ({"jev_prompt_attention": "bidirectional"}, {"prompt_attention": "bidirectional"}),
}


def write(folder, kind):
    """Instant's head is tied, as in the small sizes."""
    tokenizer, tied = checkpoints._write_tokenizer(folder), kind == "instant"
    (folder / "chat_template.jinja").write_text(checkpoints.CHAT_TEMPLATE + "{{ '<think>\\n\\n</think>\\n\\n' }}")
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = transformers.Qwen3_5Config(
        text_config=checkpoints.QWEN | {"tie_word_embeddings": tied},
        vision_config=checkpoints.VISION,
        tie_word_embeddings=tied,
        **dict(zip(names, map(tokenizer.token_to_id, checkpoints.MEDIA_TOKENS), strict=True)),
        **KINDS[kind][0],
    )
    config.save_pretrained(folder)
    tensors = checkpoints._randomised(transformers.Qwen3_5ForConditionalGeneration(config)).state_dict()
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items() if not (tied and name == "lm_head.weight")}
    shard = "model-00001.safetensors"
    save_file(tensors, folder / shard)
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, shard)}
    checkpoints.write_json(folder / "model.safetensors.index.json", index)
    letters = list(map(tokenizer.token_to_id, ascii_uppercase))
    settings = {"temperature_by_type": TEMPERATURES, "letter_token_ids": letters, "max_options_per_pass": 26}
    checkpoints.write_json(folder / "decision_config.json", settings | KINDS[kind][1])
    return folder


def prompt(state, instructions, lines):
    options = "\n".join(f"{ascii_uppercase[place]}) {line}" for place, line in enumerate(lines))
    return f"{OPENING}{state}\n\nQuestion: {instructions}\nOptions:\n{options}{media_reference.END}"


class Reference:
    def __init__(self, folder, kind):
        self.model = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.bias = torch.tensor(KINDS[kind][1].get("letter_bias", [0.0] * 26))
        self.mask = "noncausal_full_attention" if kind == "instant" else "causal"

    def count(self, *parts):
        return len(self.tokenizer.encode(prompt(*parts), add_special_tokens=False))

    @torch.no_grad()
    def read(self, state, instructions, lines, type_="choice", mask=None, images=()):
        """The letters' probabilities. `images` are (image, resized size), for the placeholders in the state."""
        pads = iter("<|image_pad|>" * (width * height // 1024) for _, (width, height) in images)
        text = re.sub(r"<\|image_pad\|>", lambda _: next(pads), prompt(state, instructions, lines))
        ids, model, inputs = torch.tensor([self.tokenizer.encode(text, add_special_tokens=False)]), self.model.model, {}
        if images:
            resized = [(np.array(image.resize(size, Image.Resampling.BICUBIC)), size) for image, size in images]
            inputs["pixel_values"] = torch.cat([media_reference.pixel_values([x, x], *size) for x, size in resized])
            inputs["image_grid_thw"] = torch.tensor([[1, height // 16, width // 16] for _, (width, height) in images])
        is_image = (ids == model.config.image_token_id).int()
        positions, _ = model.get_rope_index(ids, is_image, inputs.get("image_grid_thw"), None)
        visible = torch.where(reference.allowed(mask or self.mask, ids.shape[1], 0), 0.0, -torch.inf)
        masks = {"full_attention": visible[None, None], "linear_attention": None}
        hidden = model(input_ids=ids, attention_mask=masks, position_ids=positions, use_cache=False, **inputs)
        letters = self.tokenizer.convert_tokens_to_ids(list(ascii_uppercase))
        logits = self.model.lm_head(hidden.last_hidden_state[0, -1])[letters] + self.bias
        return (logits[: len(lines)].double() / TEMPERATURES.get(type_, 1)).softmax(0).tolist()
