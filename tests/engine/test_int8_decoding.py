"""How int8 changes a trained model's next token. With -s, the test prints the figures for docs/benchmarks.md."""

from dataclasses import replace
from itertools import product

import pytest
import torch
import transformers

from oneread.bench.workloads import THINGS
from oneread.kernels_torch import int8, linear, sample
from support.thoughts import GREEDY, TIMEOUT, decoding, thought

pytestmark = [pytest.mark.slow, pytest.mark.hub]

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ASKED = ("Think step by step: who should check the {} at a depot?", "What can go wrong with a {}? Explain in detail.")
PROMPTS = 32
TOKENS = 64


def in_bf16(x, rows):
    """Replaces `quantise`: it rotates the activations as the weights are rotated, and rounds them to bf16."""
    return int8.Int8Rows(int8.rotate(x).bfloat16(), torch.ones(len(x)))


def all_rows_at_once(x, weight, bias, out, epilogue, rows):
    """Replaces `linear` with one matrix product, which is much faster."""
    live = slice(int(rows.count))
    if x.values.is_floating_point():
        sums = x.values[live].float() @ weight.matrix[:, : x.values.shape[1]].float().T * weight.scales
    else:
        sums = linear.product(x, weight, slice(0, live.stop))
    linear.write(out[live], sums, bias, epilogue)


def decoded(prompts, texts, activations):
    """Forces each thought to follow its text, and returns the log-probabilities as [prompts, tokens, vocabulary]."""
    quantise = int8.quantise
    steps = []

    def quantise_steps(x, rows):
        if rows.planes == 1 or activations == "two planes":
            return quantise(x, rows)
        return in_bf16(x, rows) if activations == "bf16" else quantise(x, replace(rows, planes=1))

    def follow(logits, draws, sampling, rows):
        assert rows.count == PROMPTS
        steps.append(logits.log_softmax(1))
        return texts[:, len(steps) - 1].int()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(int8, "quantise", quantise_steps)
        patch.setattr(linear, "linear", all_rows_at_once)
        patch.setattr(sample, "sample", follow)
        settings = {"kernels": "torch", "quantization": "int8"}  # The patches replace the torch kernels.
        with decoding(MODEL, GREEDY, max_thoughts=PROMPTS, rows=2048, **settings) as scheduler:
            scheduler.submit([thought(prompt, budget=TOKENS)[0] for prompt in prompts]).result(10 * TIMEOUT)
    return torch.stack(steps, 1)


@torch.no_grad()
def test_two_planes_are_as_close_as_bf16_activations_and_closer_than_one():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    turns = [[{"role": "user", "content": form.format(thing)}] for thing, form in product(THINGS, ASKED)][:PROMPTS]
    batch = tokenizer.apply_chat_template(turns, add_generation_prompt=True, padding=True, return_tensors="pt")
    prompts = [ids[mask == 1].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    torch.manual_seed(0)
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    texts = model.generate(**batch, min_new_tokens=TOKENS, max_new_tokens=TOKENS, **settings)[:, -TOKENS:]
    model.bfloat16()
    rows = (torch.tensor([prompt + text[:-1].tolist()]) for prompt, text in zip(prompts, texts, strict=True))
    expected = torch.cat([model(ids, logits_to_keep=TOKENS).logits.float().log_softmax(2) for ids in rows])
    del model

    divergence = {}
    for activations in ("one plane", "bf16", "two planes"):
        actual = decoded(prompts, texts, activations)
        agreement = (actual.argmax(2) == expected.argmax(2)).float().mean()
        divergence[activations] = (expected.exp() * (expected - actual)).sum(2).mean()
        print(f"\n{activations}: the same top token {agreement:.1%} of the time; KL {divergence[activations]:.5f}")
    assert divergence["two planes"] < 1.05 * divergence["bf16"] < divergence["one plane"]
