"""Two local gloo processes."""

import formulas
import pytest
import torch
import torch.distributed as dist
from calls import CALLS
from compiling import assert_same_step, logged_tables, sites_in, step
from emulated_cuda import count_replays
from fusing import Parts, images
from networks import twins
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

import torch_naryeltwise as ne
from backend.test_rules import with_norms
from backend.test_training import network


def in_process(rank, body, store):
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    body(rank)
    dist.barrier()
    dist.destroy_process_group()


def spawn(body, folder):
    torch.multiprocessing.spawn(in_process, (body, folder / "store"), nprocs=2)


def data_parallel(rank):
    fused, plain = twins()
    model = DistributedDataParallel(fused)
    optimizers = [torch.optim.SGD(twin.parameters(), lr=0.1) for twin in (fused, plain)]
    for _ in range(3):
        batch, weights = torch.randn(4, 3, 8, 8), torch.randn(8, 8, 8)
        (model(batch.chunk(2)[rank]) * weights).mean().backward()
        (plain(batch.double()) * weights).mean().backward()
        for own, expected in zip(fused.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(own.grad, expected.grad.float())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def sharded_tensors(rank):
    mesh = init_device_mesh("cpu", (2,))
    # Five samples do not divide evenly.
    whole = [torch.randn(shape).double().requires_grad_() for shape in [(5, 4, 3)] * 2 + [(4,)]]

    def distributed(*placements):
        pairs = zip(whole, placements, strict=True)
        return [distribute_tensor(x.detach(), mesh, [p]).requires_grad_() for x, p in pairs]

    calls = [*CALLS.values(), lambda m, x, y, v: m.fused_sum([ne.Term(x, y[:1]), v[:3]])]
    for call in calls:
        for placements in [(Shard(0), Shard(0), Replicate()), (Shard(0), Shard(1), Shard(0))]:
            inputs, exact = distributed(*placements), call(formulas, *whole)
            result = call(ne, *inputs)
            assert result.placements == (Replicate() if call is CALLS["batch_norm"] else Shard(0),)
            torch.testing.assert_close(result.full_tensor(), exact)
            ours = torch.autograd.grad(result.square().sum(), inputs, allow_unused=True)
            theirs = torch.autograd.grad(exact.square().sum(), whole, allow_unused=True)
            torch.testing.assert_close([g if g is None else g.full_tensor() for g in ours], theirs)

    x, y, _ = (t.detach() for t in distributed(Shard(0), Shard(0), Replicate()))
    across_samples = ne.normalize_bbox(x, start_dim=0).full_tensor()
    torch.testing.assert_close(across_samples, formulas.normalize_bbox(whole[0], start_dim=0))
    running = [torch.ones(4).double() for _ in range(2)]
    spread = [
        distribute_tensor(r.clone(), mesh, [p])
        for r, p in zip(running, [Shard(0), Replicate()], strict=True)
    ]
    ne.batch_norm(x, *spread, training=True), formulas.batch_norm(whole[0], *running, training=True)
    torch.testing.assert_close([r.full_tensor() for r in spread], running)
    torch.testing.assert_close(
        ne.rms_norm(x, x.shape).full_tensor(), formulas.rms_norm(whole[0], x.shape)
    )
    module = ne.nn.NormalizeBBox(4).double()
    module(x).sum().backward()
    exact = formulas.normalize_bbox(whole[0]).sum((0, 2))
    torch.testing.assert_close(module.weight.grad, exact)
    ne.eltwise([ne.activation_sum_(x, y, "mish"), 2], "mul", out=y)
    assert x.placements == y.placements == (Shard(0),)
    torch.testing.assert_close(y.full_tensor(), 2 * formulas.activation_sum(*whole[:2], "mish"))


def back_end(rank):
    def blocks():
        torch.manual_seed(0)
        first, second = (with_norms(network_of_maps) for _ in range(2))
        # These weights fill several of DDP's buckets, so that Dynamo splits the graph.
        wide = torch.nn.Sequential(torch.nn.Conv2d(8, 4000, 3), torch.nn.Conv2d(4000, 8, 3))
        model = Parts(lambda m, x: m.second(m.wide(m.first(x))), first=first, wide=wide)
        model.second = second
        return model.train()

    def replicated(model):
        return DistributedDataParallel(model, bucket_cap_mb=1, find_unused_parameters=True)

    def sharded(model):
        for part in (model.first, model.second, model):
            fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
        return model

    launched = count_replays(pytest.MonkeyPatch(), "cpu")
    for wrap in (replicated, sharded):
        eager, twin = wrap(blocks()), wrap(blocks())
        torch.manual_seed(rank)
        with logged_tables() as tables:
            twin.compile(backend="naryeltwise", mode="reduce-overhead")
            for x in images(batch=9).chunk(3):
                found, expected = (
                    tree_map_only(DTensor, DTensor.full_tensor, step(m, x)) for m in (twin, eager)
                )
                assert_same_step(found, expected, 1e-4)
        assert len(tables) > 1 and sites_in(tables)["batch_norm"] >= 2
        assert len(launched) >= 4 or wrap is sharded, tables


def network_of_maps(m, x):
    return network(m, x).permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)


def test_the_back_end_under_ddp_and_fsdp(tmp_path):
    spawn(back_end, tmp_path)


def test_distributed_data_parallel_matches_one_process(tmp_path):
    spawn(data_parallel, tmp_path)


def test_batch_sharded_dtensors_stay_sharded(tmp_path):
    spawn(sharded_tensors, tmp_path)
