"""`mode="max-autotune"`: what wins, what is remembered, and what measuring leaves alone. No test reads a clock."""

import contextlib
import itertools
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import compilations, device_of, generating_for, on_targets
from on_mesh import place
from ranks import on_ranks
from torch.distributed.tensor import Replicate

import meshfuse
from meshfuse.support import cache
from meshfuse.support.log import logger
from meshfuse.targets.cpu.target import CpuTarget
from meshfuse.targets.cuda.target import CudaTarget
from meshfuse.targets.tuning.race import race
from meshfuse.targets.tuning.winners import Record, Winner

MODE = "max-autotune"


class Rigged:
    """A stopwatch that runs each launch, and by which the candidate at one place in the list is the fastest."""

    machine, most_candidates = "rigged", 3

    def __init__(self, fastest=1):
        self.fastest, self.races, self.refusal = fastest, 0, None

    def obstacle(self, nbytes):
        return self.refusal

    @contextlib.contextmanager
    def timing(self, nbytes):
        self.races += 1
        places = {}
        yield lambda launch: (1.0 if places.setdefault(launch, len(places)) == self.fastest else 1.5,)


@contextlib.contextmanager
def rigged(folder, fastest=1):
    stopwatch = Rigged(fastest)
    with (
        mock.patch.dict(os.environ, MESHFUSE_CACHE_DIR=str(folder)),
        mock.patch.object(CpuTarget, "stopwatch", lambda _: stopwatch),
        mock.patch.object(CudaTarget, "stopwatch", lambda _: stopwatch),
    ):
        yield stopwatch


@pytest.fixture
def stopwatch(tmp_path):
    torch.compiler.reset()
    with rigged(tmp_path) as stopwatch:
        yield stopwatch


def whole_numbers(*shape):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def column_sums(x):
    return x.sum(0)


def first_call(function, *arguments, mode=MODE):
    """Its result, and the schedule of its last kernel."""
    with compilations() as made:
        result = meshfuse.jit(function, mode=mode)(*arguments)
    return result, made[0].forward.report().kernels[-1].schedule


def winner_by(*clocks):
    """Each clock lists the microseconds of one launch, again and again."""
    readings = {(lambda: None): itertools.cycle(clock) for clock in clocks}
    return race(list(readings), lambda launch: tuple(time / 1e6 for time in next(readings[launch]))).winner


def test_the_guess_loses_only_by_more_than_the_noise():
    guess = [(10.0, 10.0)]
    assert winner_by(guess, [(9.0, 9.0)], [(8.0, 8.0)], [(30.0, 30.0)]) == 2
    assert winner_by(guess, [(9.9, 9.9)]) == 0
    assert winner_by(guess, [(8.0, 8.0), (8.0, 8.0), (12.0, 12.0)]) == 0
    assert winner_by(guess, [(11.0, 5.0)]) == 0  # it is faster only while its data is in the cache
    assert winner_by(guess, [(5.0, 5.0)] * 3 + [(10.0, 10.0)] * 9) == 0  # it was lucky at first
    assert winner_by([(9000.0,)], [(8000.0,)]) == 1
    assert winner_by([(9000.0,)], [(8000.0,)] * 4 + [(9500.0,)]) == 0


@on_targets
def test_the_winner_runs_and_is_kept(target, stopwatch):
    x = whole_numbers(60, 400).to(device_of(target))
    with generating_for(target):
        _, guessed = first_call(column_sums, x, mode=None)
        assert stopwatch.races == 0 and "measured" not in guessed
        with mock.patch.object(logger, "info") as info:
            result, schedule = first_call(column_sums, x)
        assert torch.equal(result, x.sum(0)) and schedule.endswith(", the fastest of 3 measured")
        heading, guess, winner, _ = info.call_args.args[1].splitlines()
        assert "extents [60, 400]" in heading and guess.startswith("  1500000.0 us") and winner.startswith("* ")

        stopwatch.fastest = 0
        assert first_call(column_sums, x)[1] == schedule and stopwatch.races == 1


def test_a_damaged_or_stale_winner_is_measured_again(stopwatch):
    x = whole_numbers(600, 40)
    with generating_for("shim"):
        _, guessed = first_call(column_sums, x, mode=None)
        assert not first_call(column_sums, x)[1].startswith(guessed)
        for path, _ in cache.entries():
            if b"Columns" in path.read_bytes()[:64]:
                path.write_bytes(path.read_bytes()[:-1])
        stopwatch.fastest = 0
        assert first_call(column_sums, x)[1].startswith(guessed) and stopwatch.races == 2
        stopwatch.most_candidates = 2
        assert first_call(column_sums, x)[1].endswith("of 2 measured") and stopwatch.races == 3


def test_of_two_that_measure_at_once_the_first_to_finish_decides(stopwatch):
    record, first = Record("key", is_for_all_ranks=False), Winner("first", measured=2)

    def overtaken():
        assert record.winner(lambda: first) == first
        return Winner("second", measured=2)

    assert record.winner(overtaken) == first


@pytest.mark.parametrize("options", [{"mode": "max-autotune-no-cudagraphs"}, {"options": {"max_autotune": True}}])
def test_the_graph_cache_tells_the_modes_apart(stopwatch, options):
    def call(**options):
        torch.compiler.reset()
        x = whole_numbers(60, 400)
        assert torch.equal(torch.compile(column_sums, backend=meshfuse.backend, **options)(x), x.sum(0))
        return stopwatch.races

    assert [call(), call(**options), call(**options)] == [0, 1, 1]
    stopwatch.machine = "another"  # a program that is loaded from disk still measures
    assert [call(), call(**options)] == [1, 2]


def test_backward_is_measured_too(stopwatch):
    x, bias = whole_numbers(60, 400), whole_numbers(400).requires_grad_()
    result = meshfuse.jit(lambda x, bias: x * bias, mode=MODE)(x, bias)
    before = stopwatch.races
    result.backward(x)
    assert stopwatch.races == before + 1 and torch.equal(bias.grad, (x * x).sum(0))


@pytest.mark.parametrize("target", ["cpu", "shim"])
def test_nearby_sizes_share_a_measurement(target, stopwatch):
    jitted = meshfuse.jit(column_sums, mode=MODE)
    with generating_for(target):
        for rows, races in ((40, 1), (41, 1), (44, 1), (70, 2)):
            x = whole_numbers(rows, 400)
            torch._dynamo.mark_dynamic(x, 0)
            assert torch.equal(jitted(x), x.sum(0)) and stopwatch.races == races


@on_targets
def test_measuring_trips_no_check_and_touches_nothing_of_the_users(target, stopwatch):
    def step(total, table, rows):
        total.add_(table[rows - 1000].sum(0))  # made-up rows are out of bounds

    device = device_of(target)
    total, table = whole_numbers(400).to(device), whole_numbers(50, 400).to(device)
    rows, expected = torch.arange(1000, 1040, device=device), total + table[:40].sum(0)
    generator = torch.cuda if device == "cuda" else torch
    state, jitted = generator.get_rng_state(), meshfuse.jit(step, mode=MODE)
    with generating_for(target):
        jitted(total, table, rows)
    assert stopwatch.races == 1 and torch.equal(total, expected) and torch.equal(generator.get_rng_state(), state)
    if target == "cpu":
        with pytest.raises(IndexError):
            jitted(total, table, rows + 50)


def test_no_winner_reads_the_tokens_that_attention_hides(stopwatch):
    def attend(query, cached, position):
        return F.scaled_dot_product_attention(query, cached, cached, (torch.arange(600) <= position)[None])

    stopwatch.most_candidates, cached = 12, torch.ones(1, 2, 600, 32)
    cached[:, :, 64:] = torch.nan
    with mock.patch.object(logger, "info") as info:
        result, _ = first_call(attend, torch.zeros(1, 2, 2, 32), cached, torch.tensor(63))
    _, *candidates = info.call_args.args[1].splitlines()
    assert torch.equal(result, torch.ones(1, 2, 2, 32)) and all("us  FewQueries" in line for line in candidates)


def test_the_guess_stays_where_nothing_can_be_timed(stopwatch):
    stopwatch.refusal, x = "no room", whole_numbers(60, 400)
    assert first_call(column_sums, x)[1] == first_call(column_sums, x, mode=None)[1]
    assert stopwatch.races == 0


@on_ranks(most=2)
def test_ranks_with_other_clocks_and_disks_agree(world, tmp_path):
    x, mesh = torch.randn(600, 40, generator=torch.Generator().manual_seed(0)), world.mesh()
    with rigged(tmp_path / str(world.rank), fastest=world.rank), generating_for("shim"):
        result, schedule = first_call(column_sums, place(x, mesh, [Replicate()]))
    outcomes = [None] * mesh.size()
    torch.distributed.all_gather_object(outcomes, (result.to_local().tolist(), schedule))
    assert outcomes[0] == outcomes[1] and "measured" in schedule


@on_ranks(most=2)
def test_a_job_overrides_what_one_of_its_machines_remembers(world, tmp_path):
    own = Winner(f"rank {world.rank}", measured=2)
    with rigged(tmp_path / str(world.rank)):
        alone, together = Record("remembered", is_for_all_ranks=False), Record("remembered", is_for_all_ranks=True)
        assert alone.winner(lambda: own) == own
        for rank in range(2):  # neither waits for the other
            if rank == world.rank:
                assert together.winner(lambda: own).schedules == "rank 0"
            torch.distributed.barrier()
        assert alone.winner(lambda: own).schedules == "rank 0"


def decode(x, weight, keys, values, position):
    query = F.linear(F.rms_norm(x, x.shape[-1:]), weight).view(1, 8, 1, 64)
    visible = torch.arange(keys.shape[2], device=x.device) <= position
    return F.scaled_dot_product_attention(query, keys, values, visible[None])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function, shapes",
    [
        (lambda x: x.softmax(-1), [(512, 3000)]),
        (lambda x, weight: F.gelu(x @ weight / 32), [(2048, 1024), (1024, 2048)]),
        (lambda *xs: decode(*xs, 1500) / 8, [(1, 512), (512, 512), (1, 8, 2048, 64), (1, 8, 2048, 64)]),
    ],
)
def test_a_gpu_measures_and_then_replays(function, shapes, tmp_path, monkeypatch, recwarn):
    monkeypatch.setenv("MESHFUSE_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    torch.manual_seed(0)
    arguments = [torch.randn(shape, device="cuda", dtype=torch.float16) / 4 for shape in shapes]
    options = {"max_autotune": True, "triton.cudagraphs": True}
    compiled = torch.compile(function, backend=meshfuse.backend, options=options)
    with mock.patch.object(logger, "info") as info:
        for _ in range(3):
            torch.testing.assert_close(compiled(*arguments), function(*arguments), rtol=2e-3, atol=2e-3)
    assert any(str(call.args[1]).startswith("measured") for call in info.call_args_list)
    assert not [warning for warning in recwarn if "meshfuse" in str(warning.message)]


@pytest.mark.gpu
def test_a_new_size_inside_the_users_capture_is_not_measured(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHFUSE_CACHE_DIR", str(tmp_path))
    jitted, graph = meshfuse.jit(lambda x: x * 2, mode=MODE), torch.cuda.CUDAGraph()
    short, long = (whole_numbers(length).cuda() for length in (10_000, 100_000))
    torch._dynamo.mark_dynamic(short, 0)
    torch._dynamo.mark_dynamic(long, 0)
    jitted(short)
    with torch.cuda.graph(graph):
        result = jitted(long)
    graph.replay()
    assert torch.equal(result, long * 2)
