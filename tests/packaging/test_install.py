"""meshfuse, installed as a user would, away from this checkout. Its dependencies are this environment's."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--quiet")


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def project(tmp_path):
    """A copy, since building leaves files behind."""
    copy = tmp_path / "project"
    shutil.copytree(CHECKOUT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, copy)
    return copy


def wheel(project):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", project / "dist", project)
    [built] = (project / "dist").glob("meshfuse-*-py3-none-any.whl")
    package = project / "src" / "meshfuse"
    sources = {path.relative_to(package.parent).as_posix() for path in package.rglob("*") if path.is_file()}
    assert {name for name in zipfile.ZipFile(built).namelist() if name.startswith("meshfuse/")} == sources
    return built


def git_url(project):
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for command in (["init", "--quiet"], ["add", "."], [*identity, "commit", "--quiet", "--message", "test"]):
        run("git", *command, cwd=project)
    return f"git+{project.as_uri()}"


def install(source, site):
    """Returns the package's files."""
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--no-compile", "--target", site, source)
    return {path.relative_to(site): path.read_bytes() for path in (site / "meshfuse").rglob("*") if path.is_file()}


def test_a_wheel_and_a_git_url_install_the_same_files_and_the_demo_runs(project, tmp_path):
    site, other_site = tmp_path / "site", tmp_path / "other"
    assert install(git_url(project), other_site) == install(wheel(project), site)
    assert (other_site / "bin" / "meshfuse").read_bytes() == (site / "bin" / "meshfuse").read_bytes()
    shutil.rmtree(project)
    as_a_user = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "PATH": ""}}  # with no C compiler

    location = run(
        sys.executable, "-c", "import importlib.util as u; print(u.find_spec('meshfuse').origin)", **as_a_user
    )
    assert Path(location.strip()).is_relative_to(site)
    output = run(site / "bin" / "meshfuse", "demo", **as_a_user)
    assert "kernel" in output and ": ok\n" in output and "speed-up" in output
