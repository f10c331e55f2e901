"""A model's whole life on a mesh: the meta device, whole steps, checkpoints and generating."""

import contextlib
import copy
import shutil
import tempfile

import manual
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import compilations, report_and_result
from on_mesh import assert_holds, kinds, place, whole
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import meshfuse as mf


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = nn.Embedding(11, 8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.tp_plan = {"table": "embedding_rowwise", "up": "colwise", "down": "rowwise", "experts.*": "colwise"}
        self.register_buffer("scale", torch.ones(()))

    def initialise(self):
        for layer in self.children():
            layer.reset_parameters()
        nn.init.trunc_normal_(self.table.weight, mean=1.0, std=0.5, a=0.5, b=3.0)
        self.scale.fill_(1)


def placements(model):
    return {name: parameter.placements for name, parameter in model.named_parameters()}


@on_ranks(most=2, devices=["cpu", "cuda"])
def test_a_step_is_one_graph_whose_gradients_are_placed_like_their_parameters(world):
    mesh = world.mesh()
    torch.manual_seed(0)
    reference = nn.Linear(16, 48, bias=False).to(world.device)
    model = mf.distribute(copy.deepcopy(reference), mesh, {"*": [mf.FullyShard()]})

    def step(model, optimizer, x):
        heads = model(mf.stream(x, 1, 2)).view(8, 8, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        loss = mf.shard(mixed, mesh, [Shard(1)]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        return loss

    ours, eagers = (torch.optim.AdamW(each.parameters()) for each in (model, reference))
    first, second = torch.randn(2, 8, 8, 16).to(world.device)
    compiled = mf.jit(step)
    report, loss = report_and_result(compiled, model, ours, place(first, mesh, [Shard(0)]))
    assert_holds(loss, step(reference, eagers, first))
    with compilations() as made:
        assert_holds(compiled(model, ours, place(second, mesh, [Shard(0)])), step(reference, eagers, second))
    assert not made and report.backward is None
    assert kinds(report).count("reduce_scatter") == 1 and kinds(report).count("all_to_all") == 2
    assert_holds(model.weight, reference.weight)
    assert_holds(model.weight.grad, reference.weight.grad)
    assert model.weight.grad.placements == ours.state[model.weight]["exp_avg"].placements == (Shard(0),)


@on_ranks(most=2)
def test_a_rank_outside_the_losss_mesh_holds_none_of_it(world):
    mesh = DeviceMesh("cpu", [1])
    weight = place(torch.ones(4, requires_grad=True), mesh, [Replicate()])

    def step():
        loss = weight.square().sum()
        loss.backward()
        return loss

    assert_holds(report_and_result(mf.jit(step))[1], torch.tensor(4.0))
    assert_holds(weight.grad, torch.full((4,), 2.0))


@on_ranks(most=2)
def test_a_plain_parameter_gets_a_plain_gradient(world):
    weight, x = torch.ones(4, requires_grad=True), torch.arange(24.0).view(6, 4)
    mf.jit(lambda x: (x * weight).sum().backward())(place(x, world.mesh(), [Shard(0)]))
    assert not isinstance(weight.grad, DTensor)
    assert_holds(weight.grad, x.sum(0))


@on_ranks(least=2, most=2, devices=["cpu", "cuda"])
def test_a_module_from_the_meta_device_holds_its_shards_alone_and_gets_one_devices_values(world):
    with torch.device("meta"):
        model = Block()
    mf.distribute(model, world.mesh(), model.tp_plan)
    assert model.table.weight.to_local().untyped_storage().nbytes() == (6, 5)[world.rank] * 8 * 4
    assert all(whole(x).isnan().all() for x in model.state_dict().values())

    torch.manual_seed(world.rank)
    report, _ = report_and_result(mf.jit(model.initialise))
    assert kinds(report) == ["broadcast"]  # of the seed
    reference = Block().to(world.device)
    torch.manual_seed(0)
    mf.jit(reference.initialise)()
    for name, expected in reference.state_dict().items():
        assert_holds(model.state_dict()[name], expected, rtol=0, atol=0)
    table = reference.table.weight
    assert table.min() > 0.5 and table.max() < 3 and 1.0 < table.mean() < 1.3 and 0.3 < table.std() < 0.5


@on_ranks(least=4, most=4)
def test_styles_stand_for_placements(world):
    mesh, plan = world.mesh(2, 2, names=("tp", "dp")), Block().tp_plan
    cuts = {"table.weight": Shard(0), "up.weight": Shard(0), "up.bias": Shard(0), "down.weight": Shard(1)}
    cuts["down.bias"] = Replicate()
    assert placements(mf.distribute(Block(), mesh, plan)) == {name: (cut, Replicate()) for name, cut in cuts.items()}
    both = {name: [style, mf.FullyShard()] for name, style in plan.items()}
    assert placements(mf.distribute(Block(), mesh, both)) == {name: (cut, Shard(0)) for name, cut in cuts.items()}


@on_ranks(most=2)
def test_a_bad_plan_leaves_the_module_as_it_was(world):
    with torch.device("meta"):
        model = Block()
    for plan, cause in [
        ({"up": "colwise", "down": "diagonal"}, "`down.weight` has the style 'diagonal'"),
        ({"upp": "colwise"}, "'upp' matches no parameter"),
        (None, "must map patterns to placements"),
    ]:
        with pytest.raises(mf.ShardingError, match=cause):
            mf.distribute(model, world.mesh(), plan)
    assert all(x.is_meta and not isinstance(x, DTensor) for x in model.state_dict().values())


@contextlib.contextmanager
def in_one_folder(world):
    if world.rank == 0:
        world.store.set("folder", tempfile.mkdtemp())
    folder = world.store.get("folder").decode()
    with contextlib.chdir(folder):
        yield
    dist.barrier()
    if world.rank == 0:
        shutil.rmtree(folder)


@on_ranks(most=2, devices=["cpu", "cuda"], seconds=400)
def test_the_manual_trains_resumes_and_generates(world):
    transformers = pytest.importorskip("transformers")
    with in_one_folder(world):
        with compilations() as made:
            page = manual.run("jobs.md")
        dist.barrier()
        saved = transformers.LlamaForCausalLM.from_pretrained("trained").to(page["mesh"].device_type)
    assert all(each.backward is None for each in made)

    model, resumed = page["model"], page["resumed"]
    for before, after, plain in zip(model.parameters(), resumed.parameters(), saved.parameters(), strict=True):
        assert torch.equal(whole(before), plain) and torch.equal(whole(after), plain)
        state = page["resumed_optimizer"].state[after]
        assert state["step"] == 3 and state["exp_avg"].placements == after.placements
        assert torch.equal(whole(state["exp_avg_sq"]), whole(page["optimizer"].state[before]["exp_avg_sq"]))

    prompt, generator = page["prompt"], page["generator"]
    for answer in page["answers"].values():
        assert type(answer.sequences) is torch.Tensor
        assert torch.equal(answer.sequences, saved.generate(prompt, max_new_tokens=4))
        (cache,) = (value for value in answer.values() if isinstance(value, transformers.Cache))
        assert cache.layers[0].keys.placements == cache.layers[0].values.placements == (Shard(1),)

    options = {"max_new_tokens": 4, "do_sample": True, "cache_implementation": "dynamic"}
    torch.manual_seed(world.rank)
    sampled = generator.generate(prompt, **options)
    torch.manual_seed(0)
    assert torch.equal(sampled, saved.generate(prompt, **options))
