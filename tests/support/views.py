"""The same values in the memory layouts that users bring."""

import torch

GUARD = 77


def _channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x


def _channel_slice(x, before, after, arrange=lambda buffer: buffer):
    if x.dim() < 2:
        return x
    shape = (x.shape[0], before + x.shape[1] + after, *x.shape[2:])
    return arrange(x.new_full(shape, GUARD)).narrow(1, before, x.shape[1]).copy_(x)


def _misaligned(x):
    return x.new_full((x.numel() + 2,), GUARD)[1:-1].view(x.shape).copy_(x)


def _stepped(x):
    buffer = x.new_full([2 * size + 1 for size in x.shape], GUARD)
    return buffer[(slice(1, None, 2),) * x.dim()].copy_(x)


def _reversed(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": _channels_last,
    "slice": lambda x: _channel_slice(x, 8, 16),
    "odd_slice": lambda x: _channel_slice(x, 1, 2),
    "channels_last_slice": lambda x: _channel_slice(x, 8, 16, _channels_last),
    "channels_last_half_slice": lambda x: _channel_slice(x, 4, 0, _channels_last),
    "channels_last_odd_slice": lambda x: _channel_slice(x, 1, 2, _channels_last),
    "misaligned": _misaligned,
    "stepped": _stepped,
    "reversed": _reversed,
}


def randn(shape, dtype=torch.float32, device="cpu", layout="contiguous"):
    return LAYOUTS[layout](torch.randn(shape).to(device, dtype))


def guarded_out(like, layout):
    return LAYOUTS[layout](torch.full(like.shape, GUARD, dtype=like.dtype, device=like.device))


def assert_guards_intact(out):
    """Nothing in the storage was written but `out` itself. Overwrites it."""
    out.fill_(GUARD)
    storage = out.new_empty(0).set_(out.untyped_storage())
    assert torch.equal(storage, torch.full_like(storage, GUARD))
