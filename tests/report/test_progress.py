import contextlib
import io
import threading

import pytest
import torch

import meshfuse
from meshfuse.support import progress
from meshfuse.targets.cpu.target import CpuTarget


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = threading.Condition()

    def isatty(self):
        return True

    def write(self, text):
        with self.written:
            self.written.notify_all()
            return super().write(text)

    def wait_for(self, text):
        with self.written:
            assert self.written.wait_for(lambda: text in self.getvalue(), timeout=30)


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0.01)
    return Terminal()


ERASED = "\r\x1b[K\r"


@pytest.mark.parametrize("compiler", [meshfuse.jit, torch.compile(backend=meshfuse.backend)], ids=["jit", "compile"])
def test_a_slow_compile_says_what_it_is_doing_and_is_erased(compiler, terminal, monkeypatch):
    build = CpuTarget.build

    def slow_build(target, source):
        terminal.wait_for("building kernel 1 of 1")
        return build(target, source)

    monkeypatch.setattr(CpuTarget, "build", slow_build)
    with contextlib.redirect_stderr(terminal):
        assert compiler(lambda x: x * 7 + 2)(torch.ones(3)).tolist() == [9] * 3
    assert terminal.getvalue().startswith("meshfuse: compiling for ") and terminal.getvalue().endswith(ERASED)


def test_tracing_counts_as_compiling(terminal):
    @torch.compiler.assume_constant_result
    def wait_while_traced():
        terminal.wait_for("tracing")
        return 1

    def function(x):
        return x + wait_while_traced()

    with contextlib.redirect_stderr(terminal):
        assert len(meshfuse.explain(function, torch.ones(3)).kernels) == 1


def test_the_line_is_erased_before_an_error_is_shown(terminal):
    with contextlib.redirect_stderr(terminal), pytest.raises(KeyboardInterrupt), progress.step("fusing"):
        terminal.wait_for("fusing")
        raise KeyboardInterrupt
    assert terminal.getvalue().endswith(ERASED)


def test_a_quick_compile_prints_nothing(terminal, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1000)
    with contextlib.redirect_stderr(terminal), progress.step("fusing"):
        pass
    assert terminal.getvalue() == ""


def test_nothing_is_drawn_in_a_log(terminal):
    with contextlib.redirect_stderr(io.StringIO()), progress.step("fusing"):
        assert "meshfuse-progress" not in [thread.name for thread in threading.enumerate()]
