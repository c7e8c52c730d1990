"""Models whose answers a careless rewrite would change."""

import random

import pytest
import torch
import torch.nn.functional as F
from fusing import C, Parts, assert_same_answers, batch_norm, fuse_and_check, images, kernels_of
from timm.layers import BatchNormAct2d
from torch import nn

import torch_naryeltwise as ne

HAZARDS = []


def hazard(function):
    HAZARDS.append(function)
    return function


@hazard
def second_reader_of_a_norm(m, x):
    y = m.bn(m.a(x))
    return y.relu(), y


@hazard
def second_reader_of_a_convolution(m, x):
    y = m.biased(x)
    return m.bn(y), m.b(y), y.relu() + x


@hazard
def write_seen_through_another_name(m, x):
    y = kept = m.bn(m.a(x))
    y += x
    return m.relu(y) * 2, kept


@hazard
def write_seen_through_an_earlier_view(m, x):
    y = m.bn(m.a(x))
    view = y[:, :3]
    y += x
    y.relu_()
    return view


@hazard
def write_through_a_view(m, x):
    y = m.a(x)
    before = m.bn(y)
    y[:, 2:5].mul_(2).add_(1)
    return (before + y).relu()


@hazard
def write_through_a_reshape_that_copies_in_one_layout(m, x):
    y = m.bn(x.contiguous()[:, :, :, :])
    x.contiguous(memory_format=torch.channels_last).mul_(2)
    return y.relu()


@hazard
def write_into_the_input(m, x):
    before = m.bn(x)
    x += 1
    return m.relu(x) + before


@hazard
def unused_result_of_a_write(m, x):
    y = m.bn(m.a(x))
    F.relu(y, inplace=True)
    y.add_(x)
    return y


@hazard
def write_between_a_read_and_its_use(m, x):
    y = m.a(x)
    first, top = m.bn(y), torch.maximum(y, x)
    y.sigmoid_()
    return first + y, torch.maximum(top, y)


@hazard
def write_before_a_cat(m, x):
    y = m.a(x)
    first = m.bn(y).relu()
    torch.mul(x, 2, out=y)
    return torch.cat([first, m.bn2(y)], 1)


@hazard
def write_by_an_unknown_op(m, x):
    y = m.a(x)
    first = m.bn(y)
    F.selu(y, inplace=True)
    y[:, 0] = 3
    return first + y


@hazard
def write_into_a_computed_constant(m, x):
    total = m.shift * 2
    total += x.mean()
    return (total + x).relu()


@hazard
def slice_written_while_another_view_lives(m, x):
    y = m.a(x)
    view = y[:, 1:4]
    y[:, :3] += m.narrow(x)
    return view + 1


@hazard
def slice_added_to_its_own_tensor(m, x):
    y = m.a(x)
    y[:, :3] += y[:, 4:7]
    return y


@hazard
def slice_assigned_elsewhere(m, x):
    y = m.a(x)
    y[:, 2:5] = y[:, :3] + m.narrow(x)
    return y


@hazard
def slices_joined_in_another_order(m, x):
    y = m.a(x)
    return torch.cat([y[:, 3:], y[:, :3] + m.narrow(x)], 1)


@hazard
def single_channel_broadcast_over_a_slice(m, x):
    y = m.a(x)
    y[:, :3] += x[:, :1]
    return y


@hazard
def shared_modules(m, x):
    return m.bn(m.biased(m.bn2(m.biased(x)))) + m.biased(x).relu(), m.biased(x)


@hazard
def arithmetic_on_sizes(m, x):
    rows = height = x.size(2)
    rows += 2
    y = m.bn(x).contiguous().view(x.size(0), -1, height * x.size(3))
    return y * rows + height * 2 + 1, max(C, 3) * rows


@hazard
def integer_tensors(m, x):
    whole = (x * 4).long()
    return (whole + whole + 1) * 3, (x > 0) * m.bn(x) + whole


@hazard
def mixed_types(m, x):
    y = m.a(x).float()
    y += x.double()
    return y * 2, m.bn(x).double() * m.shift + x


@hazard
def rounding_division(m, x):
    return torch.div(m.bn(x), 100, rounding_mode="floor") + x


@hazard
def reduction_by_max(m, x):
    return torch.max(torch.max(m.bn(x), 1)[0], x[:, 0])


@hazard
def crossed_bounds(m, x):
    return m.bn(x).clamp(1, -1)


@hazard
def statistics_of_the_batch(m, x):
    return F.batch_norm(x, None, None, training=True).relu()


@hazard
def norm_that_makes_its_input_contiguous(m, x):
    return m.bn(x.contiguous().transpose(2, 3)).view(-1) * 2


@hazard
def large_eps_of_a_norm(m, x):
    return F.normalize(x * 0.1, eps=0.3)


@hazard
def identity_of_a_list(m, x):
    return m.idle([m.bn(x)])[0].relu()


@hazard
def residual_that_broadcasts_at_other_sizes(m, x):
    return m.bn(x) + F.pad(m.narrow(x[: 1 + (x.size(0) + 1) % 2]), (0, 0, 0, 0, 0, 5))


@hazard
def tensor_made_in_forward(m, x):
    total = torch.zeros(1, device=x.device)
    total += 1
    return m.bn(x) + total


@pytest.mark.parametrize("function", HAZARDS)
def test_hazard(function, device):
    fused = fuse_and_check(Parts(function), device)
    x = images(device)
    torch.testing.assert_close(fused(x.clone()), fused(x.clone()), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_with_views_and_writes(seed):
    steps = [
        lambda m, a, b: m.biased(a),
        lambda m, a, b: m.bn(a),
        lambda m, a, b: a + b,
        lambda m, a, b: a * b.sigmoid(),
        lambda m, a, b: torch.maximum(a, b),
        lambda m, a, b: (a - m.shift) * 0.5,
        lambda m, a, b: a.tanh(),
        lambda m, a, b: a[:],
        lambda m, a, b: a.contiguous(),
        lambda m, a, b: m.relu(a),
        lambda m, a, b: a.add_(b, alpha=0.5),
        lambda m, a, b: a.mul_(0.5),
        lambda m, a, b: (a[:, :3].add_(m.narrow(b)), a)[1],
        lambda m, a, b: torch.cat([a[:, :3].relu(), b[:, 3:] * 2], 1),
    ]
    chooser = random.Random(seed)
    for _ in range(12):
        program = [
            (chooser.choice(steps), *(min(int(chooser.expovariate(s)), i) for s in (1.5, 0.5)))
            for i in range(9)
        ]

        def function(m, x, program=program):
            values = [x]
            for step, first, second in program:
                values.insert(0, step(m, values[first], values[second]))
            return values[0], values[4]

        # From a contiguous x, `contiguous` is a view in the model and in its copy alike.
        model = Parts(function)
        fused = ne.fuse(model, (images(),))
        assert "fell back" not in ne.explain(fused)
        assert_same_answers(fused, model, images(batch=3))


class Doubling(nn.ReLU):
    def forward(self, x):
        return super().forward(x) * 2


class Shifted(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) + 1


def test_subclasses_keep_their_behaviour():
    layers = Shifted(C, C, 1), batch_norm(kind=BatchNormAct2d, act_layer=nn.SiLU), Doubling()
    fused = fuse_and_check(nn.Sequential(*layers).eval())
    assert kernels_of(fused, images()) == {"fused_sum": 1, "mul": 1}


@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_computed_weights(wrap):
    model = nn.Sequential(wrap(nn.Conv2d(C, C, 1)), batch_norm(), nn.ReLU()).eval()
    x = images()
    torch.testing.assert_close(ne.fuse(model, (x,))(x), model(x))


def test_a_constant_map_keeps_deciding_the_layout():
    model = Parts(lambda m, x: (m.map + m.bn(x)).relu().view(-1), map=nn.Parameter(images()))
    x = images().to(memory_format=torch.channels_last)
    assert_same_answers(ne.fuse(model, (images(),)), model, x)


def test_a_constant_map_larger_than_the_input():
    model = Parts(lambda m, x: (m.a(x) + m.map).relu(), map=nn.Parameter(images()))
    assert_same_answers(ne.fuse(model, (images(),)), model, images(batch=1))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (m.a(x) * 1e-5 + m.shift * 10).relu(),
        lambda m, x: (x * x * 1e-5 + m.shift * 10).relu(),
        lambda m, x: (m.a(x * 1e4) * 1e-6).abs() * 100,
        lambda m, x: ((x * 0 + m.shift * 1e3) - m.shift * 1e3) * 1e3 + x,
    ],
)
def test_constants_survive_a_conversion_to_half(function):
    model, x = Parts(function), images().half()
    fused = ne.fuse(model, (images(),)).half()
    assert_same_answers(fused, model, x, 1e-2)


def test_division_by_a_constant_with_zeros():
    model, x = Parts(lambda m, x: (m.bn(x) + x) / m.shift.relu()), images()
    assert_same_answers(fuse_and_check(model), model, x)


def test_slices_of_a_sequence_that_meet_only_in_the_example():
    def function(m, x):
        return torch.cat([x[:, : x.size(1) // 2] + x[:, : x.size(1) // 2].sin(), x[:, 3:]], 1)

    for shape in [(C,), (C, C)]:
        model = Parts(function)
        fused = ne.fuse(model, (torch.randn(2, 6, *shape),))
        assert_same_answers(fused, model, torch.randn(2, 10, *shape))
