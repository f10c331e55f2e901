"""Statements of random programs that scan, select, scatter and pool. Each keeps whole numbers whole."""


def _summable(draft):
    """Small enough for a sum to be exact in any order, and of a type that eager does not round at each step."""
    if x := draft.with_dims():
        return x, f"{x}.clamp(-4, 4).float()" if x.example.is_floating_point() else f"({x}.long() % 5)"
    return None, None


def scan(draft):
    x, terms = _summable(draft)
    if x:
        dim = draft.dim(x)
        forms = (
            f"{terms}.cumsum({dim})",
            f"{terms}.flip({dim}).cumsum({dim}).flip({dim})",
            f"{terms}.sign().cumprod({dim})",
            f"{x}.{draft.choose('cummax', 'cummin')}({dim})[{draft.integer(0, 1)}]",
        )
        draft.define(draft.choose(*forms))


def selection(draft):
    """Only for a stable sort does eager settle which of two ties is taken, and so gets the gradient."""
    if x := draft.with_dims():
        dim, descending = draft.dim(x), draft.choose(True, False)
        count = draft.choose("1", "2", "7", f"({x}.shape[{dim}] + 1) // 2")
        forms = (
            f"{x}.sort(dim={dim}, descending={descending}, stable=True)[{draft.integer(0, 1)}]",
            f"{x}.detach().topk({count}, {dim}, {descending}).values",
            f"{x}.detach().kthvalue({count}, {dim}).values",
            f"{x}.detach().contiguous().median({dim}).values",  # eager reads past a broadcast row
        )
        draft.define(draft.choose(*forms))


def accumulation(draft):
    x, terms = _summable(draft)
    if x:
        dim, y = draft.dim(x), draft.pick()
        extent = f"{x}.shape[{dim}]"
        line = f"(torch.arange({extent}, device={x}.device) ** 2 + ({y} > 0).sum()) % {extent}"
        each = f"{x}.clamp(-99, 99).long() % {extent}"
        reduce = draft.choose("sum", "amax", "amin")
        forms = (
            f"{terms}.index_add({dim}, {line}, {terms})",
            f"torch.zeros_like({terms}).scatter_add_({dim}, {each}, {terms})",
            f"{terms}.scatter_reduce({dim}, {each}, -{terms}, '{reduce}', include_self={draft.choose(True, False)})",
            f"{terms}.movedim({dim}, 0).index_put(({line},), {terms}.movedim({dim}, 0), accumulate=True)",
        )
        draft.define(draft.choose(*forms))


def window(draft):
    if x := draft.with_dims(2):
        dims = 1 if x.rank == 2 else draft.integer(1, 2)
        image = f"{x}.float().clamp(-4, 4)" + "[None]" * (dims + 2 - x.rank)
        size, stride = draft.integer(2, 3), draft.integer(1, 3)
        settings = f"{size}, {stride}, {draft.integer(0, 1)}, ceil_mode={draft.choose(True, False)}"
        forms = (
            f"F.max_pool{dims}d({image}, {settings}, return_indices=True)[{draft.integer(0, 1)}]",
            f"F.avg_pool{dims}d({image} * 4, 2, {stride})",
            f"F.adaptive_max_pool{dims}d({image}, {size})",
            f"F.interpolate({image}, scale_factor={size})",
            f"F.interpolate({image} * 16, scale_factor=2, mode='{'linear' if dims == 1 else 'bilinear'}')",
            f"F.pad({image}, {(1, size) * dims}, '{draft.choose('reflect', 'replicate')}')",
        )
        draft.define(draft.choose(*forms))


IRREGULAR_STEPS = (scan, selection, accumulation, window)
