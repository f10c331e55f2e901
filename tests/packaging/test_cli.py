import os
import subprocess
import sys
from pathlib import Path

import pytest

from meshfuse.cli import COMMANDS, main
from meshfuse.support import cache


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHFUSE_CACHE_DIR", str(tmp_path))


def test_doctor_runs_a_kernel(capsys, tmp_path):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "threads: a generated kernel ran correctly" in output
    assert "Gloo" in output and str(tmp_path) in output


def test_doctor_says_when_fusion_is_off(capsys, monkeypatch):
    monkeypatch.setenv("MESHFUSE_DISABLE", "1")
    assert main(["doctor"]) == 1
    assert "MESHFUSE_DISABLE is set" in capsys.readouterr().out


def test_cache_clear_removes_only_our_files(capsys, tmp_path):
    cache.fetch_or_build("source", "target", lambda: b"binary")
    (tmp_path / "notes.txt").touch()
    assert main(["cache", "clear"]) == 0
    assert "removed 1 entries" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("words", COMMANDS)
def test_every_command_has_help(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*words.split(), "--help"])
    assert f"usage: meshfuse {words}" in capsys.readouterr().out


def test_importing_meshfuse_loads_no_compiler():
    check = "import sys, meshfuse; print(sorted({'torch._dynamo', 'llvmlite', 'meshfuse.pipeline'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "[]\n"


@pytest.mark.gpu
def test_doctor_and_the_demo_use_the_gpu(capsys):
    assert main(["doctor"]) == 0
    assert "GiB: a generated kernel ran correctly" in capsys.readouterr().out
    assert main(["demo"]) == 0
    assert "A transformer block on cuda" in capsys.readouterr().out


def test_doctor_names_a_failure_and_goes_on(capsys, monkeypatch):
    monkeypatch.setattr("meshfuse.targets.cpu.target.link_symbol", lambda symbol: False)
    monkeypatch.setattr("tempfile.tempdir", os.environ["MESHFUSE_CACHE_DIR"])  # where the bug's script goes
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "FAILED" in output and "no OpenMP runtime" in output and "cache:" in output


def test_the_manual_lists_every_command():
    page = (Path(__file__).parents[2] / "docs" / "getting-started.md").read_text()
    assert [words for words in COMMANDS if f"`meshfuse {words}" not in page] == []


def test_nvfuser_passes_the_script_its_own_arguments(tmp_path):
    script = tmp_path / "a script.py"
    script.write_text("import sys, nvfuser\nprint(nvfuser.FusionDefinition.__module__, sys.argv[1:])\nsys.exit(3)\n")
    command = [sys.executable, "-m", "meshfuse", "nvfuser", script, "--version", "demo"]
    environment = os.environ | {"PYTHONPATH": str(Path(cache.__file__).parents[2])}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (process.returncode, process.stdout) == (3, "meshfuse.nvfuser.definition ['--version', 'demo']\n")
