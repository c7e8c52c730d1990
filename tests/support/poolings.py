"""Checks a pooling and its gradient against float64 on the CPU."""

import torch
import torch.nn.functional as F
from formulas import assert_matches


def check_trained_pooling(plain, window, device):
    exact = plain.double().requires_grad_()
    if window.is_max:
        expected = F.max_pool2d(exact, *window[1:4], ceil_mode=window.ceil_mode)
    else:
        expected = F.avg_pool2d(exact, *window[1:])
    # Whole numbers add up exactly, so a gradient at the wrong pixel of a tie cannot pass.
    grad = torch.randint(1, 4, expected.shape).to(plain.dtype)
    (dx,) = torch.autograd.grad(expected, exact, grad.double())
    x = plain.to(device, memory_format=torch.channels_last, copy=True).requires_grad_()
    result = window.compute_and_record([x], None)
    assert_matches(result.detach().cpu(), expected.detach(), plain.dtype)
    # The second is the way of a double backward pass.
    for creates_graph in (False, True):
        (found,) = torch.autograd.grad(result, x, grad.to(device), True, creates_graph)
        rounding = 1 if plain.itemsize == 2 and x.is_cuda and not creates_graph else 8
        eps = torch.finfo(plain.dtype).eps * rounding
        torch.testing.assert_close(found.cpu().double(), dx, rtol=eps, atol=0)
