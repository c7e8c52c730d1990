"""Calls from several threads and on several streams give the bits of a lone call."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import formulas
import torch
from calls import each_call, operands
from formulas import assert_matches

import torch_naryeltwise as ne

SHAPES = [(4, 16, 24, 24), (3, 21, 7, 7), (2, 300, 19, 19), (1, 8, 200, 200)]


def result_and_gradients(call, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = call(ne, *leaves)
    return [result, *torch.autograd.grad(result, leaves, inputs[0], materialize_grads=True)]


@each_call
def test_threads_each_with_a_stream(call, device):
    sets = [operands(shape, device=device) for shape in SHAPES]
    alone = [result_and_gradients(call, inputs) for inputs in sets]
    for inputs, (result, *_) in zip(sets, alone, strict=True):
        assert_matches(result, call(formulas, *inputs), torch.float32)

    def repeat(inputs, expected):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            for found in [result_and_gradients(call, inputs) for _ in range(10)]:
                torch.testing.assert_close(found, expected, rtol=0, atol=0)

    with ThreadPoolExecutor(len(sets)) as pool:
        list(pool.map(repeat, sets, alone))


@each_call
def test_a_call_waits_for_earlier_work_on_its_stream(call, gpu):
    inputs = operands(SHAPES[2], device=gpu)
    expected, late = result_and_gradients(call, inputs), [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        torch._foreach_copy_(late, inputs)
        torch.testing.assert_close(result_and_gradients(call, late), expected, rtol=0, atol=0)
