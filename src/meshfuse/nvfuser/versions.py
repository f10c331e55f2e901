"""The release of nvFuser whose interface this is."""

from torch.torch_version import TorchVersion

# A string that compares as a version, with strings and with its own kind.
Version = TorchVersion

__version__ = Version("0.2.36")


def version() -> Version:
    return __version__
