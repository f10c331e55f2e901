"""Runs an unmodified Hugging Face model on a mesh, and checks its losses or its tokens against those of one device.

    torchrun --nproc-per-node 2 examples/llama.py                     # tensor parallel
    torchrun --nproc-per-node 4 examples/llama.py --data-parallel 2   # a 2 x 2 mesh
    torchrun --nproc-per-node 2 examples/llama.py --job context       # or: fully-sharded, pipeline, experts, generate

The trained models are small and their weights are random. Only `--job generate` downloads one.
"""

import argparse
import copy

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import meshfuse as mf

SIZES = {
    "vocab_size": 251,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}

# Each job places a model on a (data, model) mesh, and returns the placements of the batch.


def tensor(model, mesh):
    plan = {"*.embed_tokens.weight": 0, "*.[qkv]_proj.weight": 0, "*.o_proj.weight": 1, "lm_head.weight": 0}
    plan |= {"*.gate_proj.weight": 0, "*.up_proj.weight": 0, "*.down_proj.weight": 1}
    mf.distribute(model, mesh, {pattern: [mf.FullyShard(1 - dim), Shard(dim)] for pattern, dim in plan.items()})
    return [Shard(0), Replicate()]


def fully_sharded(model, mesh):
    mf.distribute(model, mesh, {"*": [Replicate(), mf.FullyShard()]})
    return [Shard(0), Shard(0)]


def context(model, mesh):
    mf.distribute(model, mesh, {})
    return [Shard(0), Shard(1)]


def experts(model, mesh):
    mf.distribute(model, mesh, {"*.experts.*": [Replicate(), Shard(0)]})
    return [Replicate(), Shard(0)]


def pipeline(model, mesh):
    stages, body = [DeviceMesh(mesh.device_type, ranks) for ranks in mesh.mesh.T], model.model
    mf.distribute(body.embed_tokens, stages[0], {})
    for number, layer in enumerate(body.layers):
        mf.distribute(layer, stages[number * len(stages) // len(body.layers)], {})
    mf.distribute(body.norm, stages[-1], {})
    mf.distribute(model.lm_head, stages[-1], {})


JOBS = {job.__name__.replace("_", "-"): job for job in (tensor, fully_sharded, context, experts, pipeline)}


def train(model, tokens, steps, compile, microbatches=1):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def step(tokens):
        tokens = mf.stream(tokens, 0, microbatches)
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step = compile(step)
    losses = [step(tokens) for _ in range(steps)]
    return [(loss.full_tensor() if isinstance(loss, DTensor) else loss).tolist() for loss in losses]


def compare(mesh, steps, job=tensor):
    """The losses on a mesh, and those on one device. In a pipeline only the last stage has them."""
    torch.manual_seed(0)
    if job is experts:
        model = hf.Qwen3MoeForCausalLM(
            hf.Qwen3MoeConfig(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=48, **SIZES)
        )
    else:
        model = hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=172, **SIZES))
    reference = copy.deepcopy(model.to(mesh.device_type))
    tokens = torch.randint(model.config.vocab_size, (4, 64)).to(mesh.device_type)

    placements = job(model, mesh)
    batch = distribute_tensor(tokens, mesh, placements) if placements else tokens
    losses = train(model, batch, steps, mf.jit, microbatches=4 if job is pipeline else 1)
    return losses, train(reference, tokens, steps, compile=lambda step: step)


def generate(mesh, name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    """The tokens on a mesh, and those on one device."""
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(mesh.device_type)
    options = tokenizer("A compiler is a program that", return_tensors="pt").to(mesh.device_type)
    options.update(max_new_tokens=12, do_sample=False)
    expected = model.generate(**options)
    tokens = mf.jit(mf.distribute(model, mesh, model.tp_plan)).generate(**options)
    return tokenizer.batch_decode(tokens), tokenizer.batch_decode(expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--job", choices=[*JOBS, "generate"], default="tensor")
    parser.add_argument("--data-parallel", type=int, default=1, help="how many ways the batch is cut")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()

    world = mf.init()
    if options.data_parallel < 1 or world.size() % options.data_parallel:
        parser.error(f"--data-parallel must divide the number of ranks, which is {world.size()}")
    mesh = init_device_mesh(world.device_type, (options.data_parallel, world.size() // options.data_parallel))
    results, expected = (
        generate(world) if options.job == "generate" else compare(mesh, options.steps, JOBS[options.job])
    )
    if dist.get_rank() == world.size() - 1:
        for result, alone in zip(results, expected):
            print(f"{result!r} on a {' x '.join(map(str, mesh.shape))} mesh, {alone!r} on one device")
        if options.job == "generate":
            assert results == expected
        else:
            torch.testing.assert_close(results, expected, rtol=1e-4, atol=0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
