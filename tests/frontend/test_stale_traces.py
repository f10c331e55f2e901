"""Whatever changes between two processes, the second never runs a trace that no longer fits.

Each program has its two versions as `<before|after>`. Most compute only a number, beside one graph that all share.
"""

import contextlib
import re

import pytest
import torch
from kept_traces import new_program, traced_frames
from torch.testing import assert_close

from meshfuse import jit

pytestmark = pytest.mark.keeps_traces

CHANGES = {
    "the function": "def f(x): return <1|2>",
    "a function that it calls": "def g(): return <1|2>\ndef f(x): return g()",
    "an inner function": "def f(x): return (lambda: <1|2>)()",
    "a function of another module": ("import helper\ndef f(x): return helper.g()", "def g(): return <1|2>"),
    "an import in the function": ("def f(x):\n from helper import N\n return N + 1", "N = <1|2>"),
    "a global of another module": ("from helper import g\ndef f(x): return g()", "N = <1|2>\ndef g(): return N + 1"),
    "a name that a module lacked": ("import helper\ndef f(x): return getattr(helper, 'N', 1)", "<M|N> = 2"),
    "a library's version": ("import helper\ndef f(x): return helper.g()", "__version__ = '<1|2>'\ndef g(): return 1"),
    "code that is replaced": "def g(): return 1\ndef h(): return 2\n<|g.__code__ = h.__code__>\ndef f(x): return g()",
    "a function with no file": "scope = {}\nexec('def g(): return <1|2>', scope)\ng = scope['g']\ndef f(x): return g()",
    "its global": "scope = {'N': <1|2>}\nexec('g = lambda: N + 1', scope)\ng = scope['g']\ndef f(x): return g()",
    "a decorator": "def by(n): return lambda g: lambda x: g(x) * n\n@by(<1|2>)\ndef f(x): return 1",
    "a global": "N = <1|2>\ndef f(x): return N + 1",
    "the type of a number": "N = <1|1.0>\ndef f(x): return isinstance(N, int)",
    "the sign of zero": "N = <0.0|-0.0>\ndef f(x): return len(str(N))",
    "a global that hides a builtin": "<|def abs(n): return 5>\ndef f(x): return abs(-1)",
    "a default": "def g(n=<1|2>): return n + 1\ndef f(x): return g()",
    "a keyword's default": "def g(*, n=<1|2>): return n + 1\ndef f(x): return g()",
    "a function's attribute": "def g(): pass\ng.n = <1|2>\ndef f(x): return g.n + 1",
    "a partial": "g = functools.partial(max, <1|2>)\ndef f(x): return g(0)",
    "a cached function": "@functools.cache\ndef g(): return <1|2>\ndef f(x): return g() + 1",
    "a list": "L = [1, <1|2>]\ndef f(x): return sum(L)",
    "a long list in a class": "class A: L = [0] * 300 + [<1|2>]\ndef f(x): return A().L[-1] + 1",
    "the length of a dictionary": "D = {<|1: 1>}\ndef f(x): return len(D), bool(D)",
    "a set": "S = {'a', '<b|c>'}\ndef f(x): return 'b' in S",
    "a key that was absent": "D = {<|'n': 2>}\ndef f(x): return D.get('n', 1)",
    "the order of keys": "D = {<'a': 1, 'b': 2|'b': 2, 'a': 1>}\ndef f(x): return [n + 1 for n in D.values()]",
    "which objects are one": "A = [1]; B = <[1]|A>\ndef f(x):\n A.append(1)\n return len(B)",
    "a sentinel": "A = object(); B = <A|object()>\ndef f(x): return A is B",
    "the environment": "os.environ['KEPT_N'] = '<1|2>'\ndef f(x): return int(os.environ['KEPT_N'])",
    "a configuration": "C = types.SimpleNamespace(n=<1|2>)\ndef f(x): return C.n + 1",
    "a dataclass's default": "@dataclasses.dataclass\nclass C: n: int = <1|2>\ndef f(x): return C().n",
    "a frozen object": "@dataclasses.dataclass(frozen=True)\nclass C: n: int\nc = C(<1|2>)\ndef f(x): return c.n + 1",
    "an enum's value": "class E(enum.Enum): A = <1|2>\ne = E.A\ndef f(x): return e.value + 1",
    "a class attribute": "class A: n = <1|2>\na = A()\ndef f(x): return a.n + 1",
    "a method": "class A:\n def g(self): return <1|2>\na = A()\ndef f(x): return a.g()",
    "a property": "class A:\n @property\n def n(self): return <1|2>\na = A()\ndef f(x): return a.n",
    "an operator": "class A:\n def __neg__(self): return <1|2>\ndef f(x): return -A()",
    "a method that is added": "class A: <pass|__len__ = lambda self: 0>\na = A()\ndef f(x): return 1 if a else 2",
    "an override": "class A:\n def g(self): return 1\nclass B(A): <pass|g = lambda _: 2>\ndef f(x): return B().g()",
    "a base": "class A: pass\nclass B(<object|A>): pass\nb = B()\ndef f(x): return isinstance(b, A)",
    "a virtual base": "import abc\nclass A(abc.ABC): pass\nclass B: pass\n<|A.register(B)>\nb = B()\n"
    "def f(x): return isinstance(b, A)",
    "a static method": "class A:\n g = staticmethod(lambda n=<1|2>: n)\ndef f(x): return A.g() + 1",
    "a slot": "class A: __slots__ = 'n'\na = A(); a.n = <1|2>\ndef f(x): return a.n + 1",
    "a tensor's attribute": "X = torch.ones(1); X.n = <1|2>\ndef f(x): return X.n + 1",
    "a pattern": "import re\nP = re.compile('<a|b>')\ndef f(x): return P.match('a') is None",
    "a method on the instance": "class A:\n def g(self): return 1\na = A()\n<|a.g = lambda: 2>\ndef f(x): return a.g()",
    "a module's forward": "class M(nn.Module):\n def forward(self, x): return <1|2>\nf = M()",
    "a module's mode": "class M(nn.Module):\n def forward(self, x): return self.training + 1\nf = M()<|.eval()>",
    "a module's layers": "f = nn.Sequential(nn.Identity(), <|nn.ReLU()>)",
    "a parameter that is added": "M = nn.Linear(1, 1, bias=<False|True>)\ndef f(x): return len([*M.parameters()])",
    "a hook": "f = nn.Identity()\n<|f.register_forward_hook(lambda *_: 2)>",
    "a global hook": "f = nn.Identity()\n<|undo = nn.modules.module.register_module_forward_hook(lambda *_: 2)>",
    "one of torch's classes": "f = nn.Identity()\n<|patch(nn.Identity, 'forward', lambda *_: 2)>",
    "one of torch's functions": "<|patch(F, 'relu', lambda x, inplace: 2)>\nf = nn.ReLU()",
    "what one of torch's functions calls": "<|patch(torch, 'relu', torch.neg)>\ndef f(x): return F.relu(x)",
    "a method of Tensor": "<|patch(torch.Tensor, 'relu', torch.Tensor.neg)>\ndef f(x): return x.relu()",
    "an operator of Tensor": "<|patch(torch.Tensor, '__neg__', torch.Tensor.abs)>\ndef f(x): return -x",
    "a name that torch lacked": "<|patch(torch, 'new', 1, raising=False)>\ndef f(x): return hasattr(torch, 'new')",
    "a constant in the graph": "L = [<1.0|2.0>]\ndef f(x): return torch.tensor(L)",
    "a dtype": "X = torch.ones(2, dtype=torch.<float32|int32>)\ndef f(x): return X.is_floating_point()",
    "a shape": "X = torch.ones(<2|3>)\ndef f(x): return len(X)",
    "strides": "X = torch.ones(2, 2)<|.t()>\ndef f(x): return X.is_contiguous()",
    "a device": "X = torch.ones(2, device='<cpu|meta>')\ndef f(x): return X.is_meta",
    "requires_grad": "X = torch.ones(2, requires_grad=<False|True>)\ndef f(x): return X.requires_grad",
    "grad mode": "<|enter(torch.no_grad())>\ndef f(x): return torch.is_grad_enabled()",
    "autocast": "<|enter(torch.autocast('cpu'))>\ndef f(x): return torch.is_autocast_enabled('cpu')",
    "the default device": "<|enter(torch.device('meta'))>\ndef f(x): return torch.ones(1).is_meta",
    "a custom backward": "class G(torch.autograd.Function):\n forward = staticmethod(lambda _, x: x + 1)\n"
    " backward = staticmethod(lambda _, x: x * <1|2>)\nW = torch.ones(2, requires_grad=True)\n"
    "def f(x):\n G.apply(W).sum().backward()\n return W.grad",
}
NEVER_KEPT = {
    "an assumed constant": "@torch.compiler.assume_constant_result\ndef g(): return N\nN = <1|2>\ndef f(x): return g()",
    "a function in the graph": "@torch.compiler.allow_in_graph\ndef g(x): return x * <1|2>\ndef f(x): return g(x)",
    "an installed package": "import importlib.util as u\ndef f(x): return u.find_spec('<torch|no_such>') is None",
    "an address": "class A: pass\na = A(); N = id(a) % <1009|1013>\ndef f(x): return id(a) % 1009 == N",
}


@pytest.fixture(autouse=True)
def one_cache_for_all(fresh_state, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MESHFUSE_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "stale traces"))


def _version(texts, number):
    texts = (texts, "") if isinstance(texts, str) else texts
    return [re.sub(r"<([^<|]*)\|([^>]*)>", rf"\{number}", text) for text in texts]


def _call(folder, texts, compiler, monkeypatch):
    """The result of a new process's first call, and whether it traced anything."""
    x = torch.tensor([-1.0, 2.0])
    with monkeypatch.context() as patches, contextlib.ExitStack() as stack:
        patches.setenv("KEPT_N", "")
        patches.setattr("builtins.patch", patches.setattr, raising=False)
        patches.setattr("builtins.enter", stack.enter_context, raising=False)
        program = stack.enter_context(new_program(folder, *texts))
        stack.enter_context(getattr(program, "undo", contextlib.nullcontext()))
        function = program.f

        def with_a_graph(x):
            return function(x), x + 1

        with_a_graph.__qualname__ = folder.name  # so that each test has a shelf of its own
        with traced_frames() as traced:
            return compiler(with_a_graph)(x)[0], bool(traced)


@pytest.mark.parametrize("change", [*CHANGES, *NEVER_KEPT])
def test_a_change_is_a_miss(change, tmp_path, monkeypatch):
    before, after = (_version((CHANGES | NEVER_KEPT)[change], number) for number in (1, 2))
    for texts, must_trace in ((before, True), (before, change in NEVER_KEPT), (after, True)):
        expected, _ = _call(tmp_path, texts, lambda function: function, monkeypatch)
        actual, has_traced = _call(tmp_path, texts, jit, monkeypatch)
        assert_close(actual, expected)
        assert has_traced == must_trace


def test_a_change_that_the_trace_did_not_read_is_a_hit(tmp_path, monkeypatch):
    source = "C = types.SimpleNamespace(n=1, name='<a|b>')\nW = torch.full((2,), <1.0|2.0>)\n"
    source += "def f(x): return W if C.n else x\ndef other(): return <1|2>"
    assert _call(tmp_path, _version(source, 1), jit, monkeypatch)[1]
    result, has_traced = _call(tmp_path, _version(source, 2), jit, monkeypatch)
    assert result.tolist() == [2.0, 2.0] and not has_traced
