"""The name under which torch.distributed knows our backend."""

BACKEND = "meshfuse"
