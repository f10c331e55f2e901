import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import meshfuse
from meshfuse import cli
from meshfuse.nvfuser import DataType, FusionDefinition, install


@pytest.fixture
def own_modules():
    """Takes nvFuser's names back afterwards."""
    before = {name: module for name, module in sys.modules.items() if name.startswith("nvfuser")}
    with mock.patch.object(sys, "argv", []), mock.patch.object(sys, "path", list(sys.path)):
        yield
    for name in [name for name in sys.modules if name.startswith("nvfuser")]:
        del sys.modules[name]
    sys.modules.update(before)


def test_an_installed_nvfuser_is_left_alone_until_install_is_called(tmp_path):
    (tmp_path / "nvfuser_direct.py").write_text("is_theirs = True")
    program = """
import meshfuse.nvfuser, nvfuser_direct
assert nvfuser_direct.is_theirs
meshfuse.nvfuser.install()
import nvfuser, nvfuser_direct
assert nvfuser is nvfuser_direct is meshfuse.nvfuser
"""
    path = os.pathsep.join([str(tmp_path), str(Path(meshfuse.__file__).parents[1])])
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path}, check=True)


def test_both_names_have_their_submodules(own_modules):
    install()
    import nvfuser._C
    import nvfuser_direct.multidevice
    from nvfuser.contrib.nn.normalization import InstanceNorm3dNVFuser  # noqa: F401
    from nvfuser.nvfuser_version import Version
    from nvfuser_direct.idm import IdModel  # noqa: F401
    from nvfuser_direct.pytorch_utils import DEVICE_PROPERTIES, torch_dtype_to_nvfuser_dtype  # noqa: F401

    assert nvfuser_direct.multidevice.DeviceMesh is nvfuser.DeviceMesh and nvfuser._C.Scalar is nvfuser.Scalar
    assert torch_dtype_to_nvfuser_dtype(torch.half) is DataType.Half and nvfuser.version() > Version("0.2.9")


def test_a_repro_script_runs(own_modules, device, tmp_path, capsys):
    x = torch.randn(6, 8, device=device)
    inputs = [x, x.T[::2], (x > 0)[:, :1], x.to(torch.float8_e5m2).T, -math.inf, [4, 12]]
    with FusionDefinition() as fd:
        dense, *others = map(fd.from_pytorch, inputs[:4])
        fd.add_output(fd.ops.reshape(fd.ops.maximum(dense, fd.define_scalar()), fd.define_vector(2)))
        for other in others:
            fd.add_output(other)
    fd.execute(inputs, save_repro_inputs=True)
    assert fd.last_repro_script() == fd.repro_script_for(inputs) and "inputs" not in fd.repro_script_for()

    (tmp_path / "neighbour.py").write_text("import sys\nwords = sys.argv[1:]")
    ending = "import neighbour\nprint(__name__, neighbour.words, [x.stride() for x in inputs[:4]], inputs[4:])"
    (tmp_path / "repro.py").write_text(fd.last_repro_script() + ending)
    assert cli.main(["nvfuser", str(tmp_path / "repro.py"), "--size", "3"]) == 0
    del sys.modules["neighbour"]
    assert capsys.readouterr().out == f"__main__ ['--size', '3'] {[x.stride() for x in inputs[:4]]} {inputs[4:]}\n"


def test_a_missing_script(tmp_path, capsys):
    assert cli.main(["nvfuser", str(tmp_path / "absent.py")]) == 2
    assert "there is no file" in capsys.readouterr().err
