"""Trains an unmodified Hugging Face Llama on a mesh, and checks its losses against those of one device.

    torchrun --nproc-per-node 2 examples/llama.py                     # tensor parallel
    torchrun --nproc-per-node 4 examples/llama.py --data-parallel 2   # a 2 x 2 mesh

The model is small and its weights are random, so nothing is downloaded.
"""

import argparse
import copy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from transformers import LlamaConfig, LlamaForCausalLM

import meshfuse as mf

# The dim of each weight that the tensor-parallel axis cuts. All other parameters are replicated.
SHARDED_DIMS = {
    "*.embed_tokens.weight": 0,
    "*.[qkv]_proj.weight": 0,
    "*.o_proj.weight": 1,
    "*.gate_proj.weight": 0,
    "*.up_proj.weight": 0,
    "*.down_proj.weight": 1,
    "lm_head.weight": 0,
}


def small_llama(device):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=251,
        hidden_size=64,
        intermediate_size=172,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    return LlamaForCausalLM(config).to(device)


def train(model, tokens, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(steps):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append((loss.full_tensor() if isinstance(loss, DTensor) else loss).item())
    return losses


def compare(mesh, steps):
    """The losses on a (data, tensor) mesh, and those on one device."""
    model = small_llama(mesh.device_type)
    reference = copy.deepcopy(model)
    tokens = torch.randint(model.config.vocab_size, (4, 32)).to(mesh.device_type)

    mf.distribute(model, mesh, {pattern: [Replicate(), Shard(dim)] for pattern, dim in SHARDED_DIMS.items()})
    batch = distribute_tensor(tokens, mesh, [Shard(0), Replicate()])
    return train(mf.jit(model), batch, steps), train(reference, tokens, steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-parallel", type=int, default=1, help="how many ways the batch is cut")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()

    world = mf.init()
    if options.data_parallel < 1 or world.size() % options.data_parallel:
        parser.error(f"--data-parallel must divide the number of ranks, which is {world.size()}")
    mesh = init_device_mesh(world.device_type, (options.data_parallel, world.size() // options.data_parallel))
    losses, expected = compare(mesh, options.steps)
    if dist.get_rank() == 0:
        for step, (loss, alone) in enumerate(zip(losses, expected)):
            print(
                f"step {step}: loss {loss:.6f} on a {' x '.join(map(str, mesh.shape))} mesh, {alone:.6f} on one device"
            )
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
