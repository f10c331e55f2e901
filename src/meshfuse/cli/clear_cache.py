"""`meshfuse cache clear`."""

import argparse

from meshfuse.support import cache


def run(_options: argparse.Namespace) -> int:
    count = len(cache.entries())
    try:
        cache.trim(0)
    except OSError as error:
        raise SystemExit(f"meshfuse: cannot clear the cache: {error}") from None
    print(f"removed {count} entries from {cache.directory()}")
    return 0
