import inspect
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import generating_for
from torch import nn

import meshfuse
from meshfuse.report import wording

N = 64 * 128 * 4  # the bytes of `matrix()`


def matrix():
    return torch.randn(64, 128)


def program(x, weight):
    y = F.relu(x) + 1
    z = y.softmax(-1) @ weight
    slope = z.digamma()
    return slope.exp()


def at(function, offset):
    return f"test_printed.py:{inspect.getsourcelines(function)[1] + offset}"


def test_the_whole_report():
    report = meshfuse.explain(program, matrix().view(128, 64), matrix())
    overview, _, host_program = str(report).partition("\n\nHost program\n")
    first, second = report.kernels
    assert overview == inspect.cleandoc(f"""
        2 kernels, 1 library call, 1 fallback, no collectives
        Kernels move 192.0 KiB; eager moves 320.0 KiB, 1.7x as much

          1  kernel fused_relu_add_softmax
             {at(program, 1)}  y = F.relu(x) + 1  [relu, add]
             {at(program, 2)}  z = y.softmax(-1) @ weight  [_softmax]
             moves: 64.0 KiB; eager moves 192.0 KiB, 3.0x as much
             schedule: {first.schedule}
          2  library call aten.mm.default
             {at(program, 2)}  z = y.softmax(-1) @ weight
          3  fallback aten.digamma.default
             {at(program, 3)}  slope = z.digamma()
          4  kernel fused_exp
             {at(program, 4)}  return slope.exp()  [exp]
             moves: 128.0 KiB; eager moves 128.0 KiB, 1.0x as much
             schedule: {second.schedule}
             cut from step 3: a fallback is not fused
    """)
    assert first.schedule.startswith("rows") and second.schedule.startswith("a map")
    assert host_program.split() == report.host_program.split()
    assert (report.library_calls, report.fallbacks) == (["aten.mm.default"], ["aten.digamma.default"])


def rotate_half(x):
    return x + torch.cat([-x[:, 64:], x[:, :64]], dim=1)


def update(x):
    x[:16].mul_(2)


# For each function of `matrix()`, the bytes that one kernel moves, and those of eager's ops.
TRAFFIC = {
    "a chain": (lambda x: (x + 1).sin().cos(), 2 * N, 6 * N),
    "one op twice on a line": (lambda x: x * 2 * 3, 2 * N, 4 * N),
    "an operand used twice": (lambda x: x * x, 2 * N, 2 * N),
    "a decomposed op": (lambda x: F.hardswish(x), 2 * N, 2 * N),
    "a narrower result": (lambda x: (x + 1).half(), N + N // 2, 3 * N + N // 2),
    "a reduction": (lambda x: x.exp().sum(1), N + N // 128, 3 * N + N // 128),
    "a broadcast": (lambda x: x[:32] + x[63], N + N // 64, N + N // 64),
    "a slice": (lambda x: x[:, :32].neg().abs(), N // 2, N),
    "a cat": (rotate_half, 2 * N, N + 2 * N + 3 * N),
    "a factory": (lambda x: torch.arange(128.0).sin(), 512, 3 * 512),
    "an empty tensor": (lambda x: x[:0].sum(0), 512, 512),
}


@pytest.mark.parametrize("case", TRAFFIC)
def test_bytes_moved(case):
    function, fused, eager = TRAFFIC[case]
    report = meshfuse.explain(function, matrix())
    [kernel] = report.kernels
    assert (kernel.nbytes, kernel.eager_nbytes) == (fused, eager)


def test_a_lookup_and_an_update_move_only_the_rows_that_they_touch():
    [lookup] = meshfuse.explain(F.embedding, torch.tensor([1, 5]), matrix()).kernels
    assert lookup.nbytes == lookup.eager_nbytes == 2 * 8 + 2 * (2 * 128 * 4)
    [in_place] = meshfuse.explain(update, matrix()).kernels
    assert in_place.nbytes == in_place.eager_nbytes == N // 2


@pytest.mark.parametrize(
    "update, eager",
    [
        (lambda x, row, at: x.index_copy_(0, at, row * 2), 4 * 512 + 8),
        (lambda x, row, at: x[:1].mul_(2), 2 * 512),
    ],
    ids=["indexed", "sliced"],
)
def test_eager_reads_all_of_a_tensor_of_which_a_part_was_written(update, eager):
    def function(x, row, at):
        update(x, row, at)
        return x.sum(0)

    report = meshfuse.explain(function, torch.ones(64, 128), torch.ones(1, 128), torch.tensor([3]))
    assert sum(kernel.eager_nbytes for kernel in report.kernels) == eager + (64 + 1) * 512


def test_an_op_that_two_kernels_compute_counts_once_for_eager():
    def function(x, weight):
        y = x + 1
        return (y.sin() @ weight) * y

    report = meshfuse.explain(function, matrix(), torch.randn(128, 128))
    assert [kernel.eager_nbytes for kernel in report.kernels] == [2 * N + 2 * N, 3 * N]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.softmax(0).softmax(1), "a sum down the columns is not ready"),
        (lambda x: x.softmax(1).flip(0).softmax(1) + x.softmax(1), "needs others than its own"),
        (lambda x: (x @ x.T).exp(), "a library call is not fused"),
    ],
)
def test_a_cut_has_its_reason(function, reason):
    report = meshfuse.explain(function, torch.randn(64, 2048))
    [boundary] = report.kernels[-1].boundaries
    assert boundary.step == 1 and reason in boundary.reason
    assert f"cut from step 1: {boundary.reason}" in str(report)


def test_a_repeated_layer_is_spelt_out_once():
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(128, 128), nn.GELU())))
    with torch.no_grad():
        text = str(meshfuse.explain(lambda x: model(x), matrix()))
    assert text.count("schedule:") == 1
    assert "  6  kernel fused_gelu, as step 2\n     cut from step 5: a library call is not fused" in text


def test_the_backward_pass_quotes_the_forward_line():
    report = meshfuse.explain(program, matrix().requires_grad_(), torch.randn(128, 16))
    backward = str(report).partition("\nBackward: ")[2]
    assert backward == str(report.backward)
    assert f"{at(program, 2)}  z = y.softmax(-1) @ weight  [_softmax, _softmax_backward_data]" in backward


def test_a_program_with_no_steps():
    assert str(meshfuse.explain(lambda x: x.T, matrix())).startswith("no kernels, no library calls, no fallbacks")


def test_a_cuda_kernel_has_its_name_in_its_source():
    with generating_for("shim"):
        [kernel] = meshfuse.explain(lambda x: F.silu(x) * x, matrix()).kernels
    assert kernel.name == "fused_silu_mul"
    assert "__global__" in kernel.source and "\nfused_silu_mul(" in kernel.source


def test_a_dump_has_the_report_of_a_torch_compile_graph(tmp_path, monkeypatch):
    args = matrix(), torch.randn(128, 16)
    explained = meshfuse.explain(program, *args)
    explained.save_html(tmp_path / "explained.html")
    monkeypatch.setenv("MESHFUSE_DUMP", str(tmp_path / "dump"))
    torch.compile(program, backend=meshfuse.backend, dynamic=False)(*args)
    [folder] = (tmp_path / "dump").iterdir()
    assert (folder / "report.txt").read_text() == f"{explained}\n"
    assert (folder / "report.html").read_text() == (tmp_path / "explained.html").read_text()


def test_symbolic_sizes_count_as_the_traced_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHFUSE_DUMP", str(tmp_path))
    torch.compile(lambda x: (x + 1).sin(), backend=meshfuse.backend, dynamic=True)(matrix())
    [report] = tmp_path.glob("*/report.txt")
    assert "Kernels move 64.0 KiB; eager moves 128.0 KiB" in report.read_text()


def test_sizes():
    assert list(map(wording.size, [0, 1023, 1024, 3 << 19, 5 << 30])) == [
        "0 B",
        "1023 B",
        "1.0 KiB",
        "1.5 MiB",
        "5.0 GiB",
    ]


def test_the_manual_shows_what_its_example_prints(tmp_path, capsys):
    page = (Path(__file__).parents[2] / "docs" / "reports.md").read_text()
    example, shown = re.findall(r"(?s)```(?:python|text)\n(.*?)```", page)[:2]
    (tmp_path / "example.py").write_text(example)
    runpy.run_path(str(tmp_path / "example.py"))

    def on_any_machine(text):
        return re.sub(r"schedule: .*", "", text.partition("Host program")[0])

    assert on_any_machine(capsys.readouterr().out) == on_any_machine(shown)
