import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import meshfuse
from meshfuse.frontend.calling import graph_key
from meshfuse.support import cache


def function(x, weight):
    return (x @ weight).tanh() * torch.tensor([2.0]) if x.shape[0] < 10 else (x @ weight).relu()


def check(rows=3, training=True, **options):
    """As a new process would, but for its imports."""
    torch.compiler.reset()
    args = torch.randn(rows, 4), torch.randn(4, 5, requires_grad=training)
    got, want = torch.compile(function, backend=meshfuse.backend, **options)(*args), function(*args)
    assert_close(got, want)
    if training:
        for _ in range(2):
            assert_close(*(torch.autograd.grad(y.sum(), args[1], retain_graph=True) for y in (got, want)))


@pytest.mark.parametrize("training", [False, True])
def test_a_second_start_compiles_nothing(programs, training):
    check(training=training)
    assert len(programs) == 1 + training
    check(training=training)
    assert len(programs) == 1 + training


def test_a_new_process_starts_warm(tmp_path):
    script = tmp_path / "step.py"
    script.write_text(
        "import sys, torch, meshfuse\n"
        "from meshfuse.frontend.calling import compiled_graph\n"
        "from meshfuse.frontend.jit import frames\n"
        "if sys.argv[1] == 'warm':\n"
        "    del compiled_graph.to_graph\n"
        "    frames._Tracer._attempt_in_turn = lambda *_, **__: sys.exit('jit has traced')\n"
        "class Model(torch.nn.ReLU):\n"
        "    names = {'first', 'second', 'third'}\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) * 2 if 'first' in self.names else x in {'a', 'b', 'c'}\n"
        "x = torch.ones(2, requires_grad=True)\n"
        "torch.compile(lambda x: (x * x).sum(), backend='meshfuse')(x).backward()\n"
        "assert sys.argv[1] == 'cold' or 'torch._inductor.lowering' not in sys.modules\n"
        "print(meshfuse.jit(Model())(x.grad).tolist())\n"
    )
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"), "PATH": ""}  # no C compiler
    for seed, start in enumerate(("cold", "warm")):
        environment["PYTHONHASHSEED"] = str(seed)  # which orders sets of strings
        assert subprocess.check_output([sys.executable, script, start], env=environment, text=True) == "[4.0, 4.0]\n"
    assert not (tmp_path / "inductor" / "aotautograd").exists()


def test_symbolic_entries_serve_other_sizes(programs):
    for rows in (3, 20, 6, 30):
        check(rows, training=False, dynamic=True)
    assert len(programs) == 2


def test_a_guard_with_alternatives_does_not_excuse_the_others(programs):
    def regroup(x):
        return x.unflatten(1, (-1, 4)).transpose(1, 2).flatten(1) + 1  # a view at a width of 4, and else a copy

    for shape in ((3, 12), (3, 4)):
        torch.compiler.reset()
        x = torch.randn(shape)
        assert torch.equal(torch.compile(regroup, backend=meshfuse.backend, dynamic=True)(x), regroup(x))
    assert len(programs) == 2


def test_a_float_that_is_first_read_in_a_checkpoint_is_guarded():
    def normalize(x, eps):
        return checkpoint(lambda y: torch.rms_norm(y, (6,), eps=eps), x, use_reentrant=False)

    torch.compiler.reset()
    x, compiled = torch.randn(4, 6), torch.compile(normalize, backend=meshfuse.backend)
    for eps in (0.75, 0.5, 0.25):
        assert_close(compiled(x, eps), normalize(x, eps))


def test_the_key_covers_our_source_and_the_mode(programs, monkeypatch):
    check(training=False)
    check(training=False, mode="reduce-overhead")
    monkeypatch.setattr(graph_key, "_source_digest", lambda: "edited")
    check(training=False)
    assert len(programs) == 3


def test_damaged_entries_are_rebuilt(programs):
    check(training=False)
    for path, _ in cache.entries():
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    check(training=False)
    check(training=False)
    assert len(programs) == 2


def test_a_folder_that_cannot_be_written_is_only_slower(programs, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MESHFUSE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    check(training=False)
    check(training=False)
    assert len(programs) == 2
