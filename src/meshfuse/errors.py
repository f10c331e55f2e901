"""The exceptions that meshfuse raises. What eager would raise is raised as eager does."""


class MeshfuseError(RuntimeError):
    """Base of every error that is particular to meshfuse."""


class ShardingError(MeshfuseError):
    """A mesh, a placement or a stream annotation does not fit the program."""


class CollectiveError(MeshfuseError):
    """Ranks disagreed about a collective, or one of them died or did not arrive."""


class InternalError(MeshfuseError):
    """A bug in meshfuse."""
