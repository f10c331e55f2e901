"""Generates text with a pretrained language model, with and without meshfuse, and prints the tokens a second.

    python examples/generate.py
    python examples/generate.py --int4 --prompt "Why is the sky blue?"

It needs the package transformers, and downloads the model on its first run.
"""

import argparse
import time

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import meshfuse as mf

GROUP = 32  # weights that share a scale and an offset


class Int4Linear(torch.nn.Module):
    """Two weights to a byte. It is plain PyTorch: meshfuse unpacks each weight as the product loads it."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        groups = linear.weight.detach().unflatten(1, (-1, GROUP))
        least, most = groups.aminmax(dim=-1, keepdim=True)
        scale = ((most - least) / 15).clamp(min=torch.finfo(groups.dtype).tiny)
        codes = ((groups - least) / scale).round().clamp(0, 15).to(torch.uint8)
        self.packed = torch.nn.Buffer(codes[..., 0::2] | codes[..., 1::2] << 4)
        self.scale, self.least, self.bias = torch.nn.Buffer(scale), torch.nn.Buffer(least), linear.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        codes = torch.stack((self.packed & 15, self.packed >> 4), -1).flatten(-2)
        return F.linear(x, (codes.to(x.dtype) * self.scale + self.least).flatten(1), self.bias)


def quantise(model: torch.nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear) and child.in_features % GROUP == 0:
                setattr(parent, name, Int4Linear(child))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--prompt", default="Explain what a compiler does.")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--cache", choices=("static", "dynamic"), default="static")
    parser.add_argument("--int4", action="store_true", help="quantise the weights first")
    options = parser.parse_args()

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    if options.int4:
        quantise(model)
    text = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt").to(device)

    def generate(generator: torch.nn.Module) -> list[int]:
        sequences = generator.generate(
            **prompt,
            min_new_tokens=options.tokens,
            max_new_tokens=options.tokens,
            do_sample=False,
            cache_implementation=options.cache,
            disable_compile=True,  # or transformers would run a static cache through Inductor
        )
        return sequences[0, -options.tokens :].tolist()

    # CUDA graphs replay one set of sizes, which only a static cache keeps.
    compiled = mf.jit(model, mode="reduce-overhead" if options.cache == "static" else None)
    generate(compiled)  # this compiles
    answers = {}
    for name, generator in (("eager", model), ("meshfuse", compiled)):
        start = time.perf_counter()
        answers[name] = generate(generator)
        print(f"{name}: {options.tokens / (time.perf_counter() - start):.1f} tokens a second")
    agreeing = next((n for n, pair in enumerate(zip(*answers.values())) if pair[0] != pair[1]), options.tokens)
    print(f"The first {agreeing} of {options.tokens} tokens are eager's.")
    print(tokenizer.decode(answers["meshfuse"], skip_special_tokens=True))


if __name__ == "__main__":
    main()
