"""Each benchmark runs, on inputs too small to say anything about speed."""

import json
import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from harness import on_devices

from meshfuse.bench import backends, decode, floor, kernels, steps
from meshfuse.bench.measure import relative_error
from meshfuse.bench.workloads import WORKLOADS, Inputs
from meshfuse.cli import main

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs a benchmark, and returns its JSON and the words of its chart."""
    monkeypatch.setattr(floor, "_COPIED_BYTES", 1 << 22)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "src"), prepend=os.pathsep)

    def run(command, status=0):
        figures, chart = tmp_path / "figures.json", tmp_path / "chart.svg"
        assert main(["bench", *command.split(), "--json", str(figures)]) == status
        assert main(["bench", "chart", str(figures), str(chart)]) == 0
        return json.loads(figures.read_text()), {text.strip() for text in ElementTree.parse(chart).getroot().itertext()}

    return run


# Without --page-faults, malloc's settings would change for every later test.
SMALL = "--dtype float32 --shrink 4096 --page-faults"


@on_devices
def test_kernels(bench, target, capsys):
    figures, words = bench(f"kernels --device {target} {SMALL} --only rope swiglu_train --backends eager meshfuse jit")
    assert list(figures["rows"]) == ["rope", "swiglu_train"]
    for row in figures["rows"].values():
        assert list(row) == ["eager", "meshfuse", "jit"]
        assert all(0 < cell["error"] < 1e-6 and cell["seconds"] > 0 for cell in row.values())
        assert f"{row['meshfuse']['share_of_floor']:.0%}" in words
    assert {"rope", "swiglu_train", "a copy"} <= words
    assert "speed, meshfuse over eager" in capsys.readouterr().out


@pytest.mark.slow
@on_devices
def test_irregular(bench, target):
    figures, _ = bench(f"irregular --device {target} {SMALL} --only likely_words edge_softmax pick_train")
    assert len(figures["rows"]) == 3
    assert all(row["meshfuse"]["error"] < 1e-5 for row in figures["rows"].values())


@on_devices
@pytest.mark.parametrize("chosen, count", [("--only modulated best_match", 2), ("--sweep --only 64x321x64", 1)])
def test_products(bench, target, chosen, count):
    figures, _ = bench(f"products --device {target} {SMALL} {chosen} --backends eager meshfuse")
    assert [row["meshfuse"]["error"] < 1e-5 for row in figures["rows"].values()] == [True] * count


@on_devices
def test_sweep(bench, target):
    figures, _ = bench(f"sweep --device {target} {SMALL} --only */17")
    assert len(figures["rows"]) == 6
    assert all(row["meshfuse"]["error"] < 1e-5 for row in figures["rows"].values())


@on_devices
def test_overhead(bench, target):
    figures, words = bench(f"overhead --device {target} --samples 1 --backends eager meshfuse jit")
    assert list(figures["rows"]) == ["two_ops", "two_ops_train", "modules"]
    assert f"{figures['rows']['two_ops']['jit']['seconds'] * 1e6:.1f} µs" in words


@on_devices
def test_models(bench, target):
    figures, _ = bench(f"models --device {target} --only bert* --layers 1 --samples 1 --backends eager meshfuse")
    ours = figures["rows"]["bert_inference"]["meshfuse"]
    assert ours["difference"] < (1e-2 if target == "cuda" else 1e-6)  # bfloat16 and float32
    assert ("used_bytes" in ours) == (target == "cuda")


@on_devices
def test_decode(bench, target, monkeypatch):
    small = replace(decode.WORKLOADS["decode_int4"], width=256, context=32, vocabulary=100)
    monkeypatch.setitem(decode.WORKLOADS, "decode_int4", small)
    figures, words = bench(f"decode --device {target} --only *int4 --layers 1 --samples 1 --backends eager meshfuse")
    ours = figures["rows"]["decode_int4"]["meshfuse"]
    assert ours["difference"] < (2e-2 if target == "cuda" else 1e-5)  # bfloat16 and float32
    assert f"{ours['share_of_floor']:.0%}" in words


def test_compile(bench):
    figures, _ = bench("compile --device cpu --only bert* passes --layers 1 --depths 2 --backends meshfuse")
    seconds = figures["rows"]["bert_inference"]["meshfuse"]
    assert seconds.keys() == {"cold_seconds", "warm_seconds", "cold_call_seconds", "warm_call_seconds"}
    [passes] = figures["passes"]
    assert passes["layers"] == 2 and passes["aten_nodes"] > 100


def test_a_backend_that_fails_loses_only_its_own_figures(bench, monkeypatch, capsys):
    def refuse(function, mode):
        raise RuntimeError("no such luck")

    monkeypatch.setattr(backends.meshfuse, "jit", refuse)
    figures, words = bench("overhead --device cpu --samples 1 --only two_ops --backends eager jit", status=1)
    assert list(figures["rows"]["two_ops"]) == ["eager"] and figures["failures"] == ["two_ops under jit"]
    assert "failed" in words and "no such luck" in capsys.readouterr().err


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_stays_in_float64_for_its_reference(name):
    workload = WORKLOADS[name]
    with torch.device("meta"):
        arguments = workload.arguments(Inputs(torch.device("meta"), torch.bfloat16, shrink=1))
        results = kernels._as_list(workload.function(*map(kernels._in_float64, arguments)))
    assert {result.dtype for result in results} - {torch.int8} == {torch.float64}


@pytest.mark.parametrize("name", steps.MODELS)
def test_a_model_takes_a_step(name):
    instance = steps.Instance(steps.MODELS[name], torch.device("cpu"), layers=1)
    assert instance.step_under("eager")().isfinite().all()


def test_a_result_of_nan_has_an_infinite_error():
    right, wrong = torch.ones(2), torch.tensor([1, math.nan])
    assert relative_error([right, wrong], [right, right]) == math.inf


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("kernels --only nothing", "no workload matches 'nothing'. There are: bias_gelu"),
        ("models --device cpu --backends jit-graphs", "jit-graphs replays CUDA graphs, which need a GPU"),
        ("overhead --json missing/figures.json", "cannot write the file that --json names"),
        ("chart missing.json chart.svg", "No such file"),
        ("chart other.json chart.svg", "other.json holds no rows"),
    ],
)
def test_bad_options_are_named(command, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("other.json").write_text("[]")
    with pytest.raises(SystemExit, match=message):
        main(["bench", *command.split()])


def gpu_check(*arguments, **environment):
    command = [CHECKOUT / "scripts" / "gpu-check", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_gpu_check_fails_without_a_gpu():
    process = gpu_check("tests", PYTHON=sys.executable, CUDA_VISIBLE_DEVICES="")
    assert process.returncode == 1 and "finds no GPU" in process.stderr


def test_gpu_check_goes_on_after_a_failure_and_reports_it(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "python $*"\ntest "$2" != pytest\n')
    python.chmod(0o755)
    process = gpu_check("tests", "sweep", "--", "a b", PYTHON=str(python), OUT=str(tmp_path / "the figures"))
    assert process.returncode == 1
    assert "tests: FAILED" in process.stdout and "sweep: passed" in process.stdout
    log = (tmp_path / "the figures" / "gpu-check.log").read_text()
    assert f"python -m meshfuse bench sweep --json {tmp_path}/the figures/sweep.json a b\n" in log


def test_fresh_programs_follow_their_seed(capsys):
    def shown(seed):
        assert main(["bench", "fresh", "--show", "--seed", str(seed), "--count", "5"]) == 0
        return capsys.readouterr().out

    assert shown(1) == shown(1) != shown(2) and shown(1).count("def program(") == 5


@on_devices
def test_fresh(bench, target):
    figures, _ = bench(f"fresh --device {target} {SMALL} --count 44 --only 43_* --backends eager meshfuse")
    assert 0 < figures["rows"]["43_biased_soft_train"]["meshfuse"]["error"] < 1e-5


def test_fresh_programs_are_ranked_by_their_bytes(capsys):
    assert main(["bench", "fresh", "--bytes", "--shrink", "4096", "--only", "18_*"]) == 0
    assert capsys.readouterr().out.split() == ["1.00", "18_capped_entropy_train", "1.00", "geomean"]


def test_several_benchmarks_share_a_chart(tmp_path):
    def saved(benchmark, speedups):
        rows = {
            f"<{n}>": {"inductor": {"seconds": speedup}, "jit": {"seconds": 1}} for n, speedup in enumerate(speedups)
        }
        document = {"benchmark": benchmark, "machine": {"device": "a GPU", "torch": "2"}, "rows": rows}
        (tmp_path / benchmark).write_text(json.dumps(document))
        return str(tmp_path / benchmark)

    chart = tmp_path / "chart.svg"
    assert main(["bench", "chart", saved("models", [1.5]), saved("fresh", [0.5, 8] * 4), str(chart)]) == 0
    assert {"<0>", "1.50x", "0.50x", "2.00x", "8.00x"} <= {
        text.strip() for text in ElementTree.parse(chart).getroot().itertext()
    }
