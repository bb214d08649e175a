"""A fused model equals its unfused twin where it meets checkpoints, hooks, transforms and tools."""

import contextlib
import copy
import io
import itertools
import pickletools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.autograd import grad
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode
from twins import NormAct, fusions, network, same, step

import bnorm
import bnorm.torch as bt

pytestmark = pytest.mark.filterwarnings("ignore:bnorm fused nothing")


def chain(inplace=False, blocks=2):
    def block():
        return nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU(inplace), nn.Dropout(0.3)

    model = nn.Sequential(*itertools.chain(*(block() for _ in range(blocks))))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def assert_twins(program, stock=None, recompute=False, shape=(4, 3, 5, 5)):
    """`program(model, x)` gives the same on three calls, and leaves the same behind."""
    stock = chain() if stock is None else stock
    fused = bt.fuse(copy.deepcopy(stock), recompute)
    for seed in range(3):
        found = []
        for model in fused, stock:
            torch.manual_seed(seed)
            model.zero_grad()
            result = program(model, x := torch.randn(shape, requires_grad=True))
            found.append((result, x.grad, [p.grad for p in model.parameters()], model.state_dict()))
        same(*found)
    return fused


def trained(y):
    y.sin().sum().backward()
    return y


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("segments", [2, 3, 4, 6])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.one_in(2)
def test_checkpoint_sequential_cuts_anywhere(segments, reentrant, recompute):
    def program(model, x):
        return trained(checkpoint_sequential(model, segments, x, use_reentrant=reentrant))

    assert_twins(program, chain(blocks=3), recompute)


def with_a_subclass(loss):
    (loss * torch.ones(()).as_subclass(Tagged)).backward()


def counted(loss):
    with FlopCounterMode(display=False):
        loss.backward()


def on_a_thread(loss):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()


FORWARDS = {
    "plain": contextlib.nullcontext,
    "counted": lambda: FlopCounterMode(display=False),
    "configured": lambda: bnorm.config(prefer="reference"),
}


@pytest.mark.parametrize("backward", [with_a_subclass, counted, on_a_thread])
@pytest.mark.parametrize("forward", FORWARDS)
@pytest.mark.parametrize("mode", ["training", "recomputing", "frozen", "converted"])
@pytest.mark.one_in(2)
def test_a_checkpoints_two_forwards_may_differ_in_their_route(forward, backward, mode):
    def program(model, x):
        if mode == "converted" and isinstance(model[1], bt.BatchNorm2d):
            bt.convert(bt.revert(model))
        with FORWARDS[forward]():
            y = checkpoint(model, x, use_reentrant=False)
        backward(y.sin().sum())
        return y

    stock = chain().train(mode != "frozen").requires_grad_(mode != "frozen")
    assert_twins(program, stock, recompute=mode == "recomputing")


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("how", ["node", "before the node", "the node before", "module"])
def test_hooks_on_the_activations_node(how, inplace):
    def program(model, x):
        seen = []

        def doubled(gradients, *upstream):
            seen.append([each.clone() for each in gradients])
            return tuple(each * 2 for each in gradients)

        if how == "module":
            with model[2].register_backward_hook(lambda _, *gradients: doubled(*gradients)):
                return trained(model(x)), seen
        y = model[:3](x)
        if how == "node":
            y.grad_fn.register_hook(doubled)
        elif how == "before the node":
            y.grad_fn.register_prehook(doubled)
        else:
            ((before, _),) = y.grad_fn.next_functions
            before.register_prehook(doubled)
        return trained(y), seen

    assert_twins(program, chain(inplace))


def changed_after_its_activation(m, x):
    z = m[1](x)
    z += m[0](F.relu(z))
    (dx,) = grad(z.sin().sum(), x, create_graph=True)
    return trained(dx)


def added_into_an_input(m, x):
    x = m[0](x).detach()
    with torch.no_grad():
        first = m.eval()[1](x)
        x += m[5](x * 2)
        return first + x


def added_into_shared_memory(m, x):
    total = torch.zeros(x.shape).share_memory_()
    address = total.data_ptr()
    total += m[1](x)
    return trained(total.relu()), total.is_shared(), total.data_ptr() == address


def returned_by_a_function(m, x):
    class Tripled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.enable_grad():
                return m[1](x)

        @staticmethod
        def backward(ctx, dy):
            return dy * 3

    return trained(F.relu(Tripled.apply(x)))


def a_frame_that_is_refilled(m, x):
    frame = np.zeros(x.shape, np.float32)
    z = m.eval().requires_grad_(False)[1](torch.from_numpy(frame))
    frame[...] = x.detach()
    return z.relu(), m[1](torch.from_numpy(frame)).relu()


def a_hook_that_keeps_the_storage(m, x):
    kept, y = [], m[:3](x)
    y.register_hook(lambda dy: kept.append(dy.untyped_storage()))
    return trained(y), torch.empty(0).set_(kept[0])


def without_buffers(m, x):
    m[1].running_mean = m[1].running_var = None
    return trained(m(x)), m.eval()(x), m.train()[1].num_batches_tracked


def an_empty_batch(m, x):
    return trained(m(x[:0]))


def any_momentum(m, x):
    m[1].momentum, m[5].momentum = 1.5, torch.tensor(0.3)
    return trained(m(x))


def profiled(m, x):
    m[2].inplace = True
    with torch.profiler.profile(record_shapes=True):
        return trained(m(x))


def after_a_reentrant_checkpoint(m, x):
    return trained(F.relu(checkpoint(m[1], x, use_reentrant=True)))


def a_tensor_from_inside_a_transform(m, x):
    kept = []
    torch.func.grad(lambda x: kept.append(x * 2) or x.sum())(x.detach())
    return trained(m[1:3](kept[0]))


def a_gradient_without_memory(m, x):
    return trained(m[1:3](x).sgn() + m[5](x).sgn() + x)


def a_late_hook(m, x):
    kept = []
    m(x)
    with m[1].register_forward_hook(lambda _, inputs, z: kept.append(z)):
        trained(m[1:3](h := x * 1))
    h.detach().zero_()
    return nn.Parameter(kept[0])


def the_input_changes_before_the_activation(m, x):
    z = m.eval().requires_grad_(False)[1](h := x * 1)
    return F.relu(z + h.detach().mul_(2))


def only_the_gradient_of_z(m, x):
    y = F.silu(z := m[1](h := x * 1))
    h.mul_(2)
    return grad(y.sum(), z)


def strides_of_single_dimensions(m, x):
    inputs = x[:, :, :1, :1], x[:1], x.mT, x[:, :, ::2]
    ordered = [each.clone(memory_format=torch.channels_last) for each in inputs]
    return [m[1](each).stride() for each in (*inputs, *ordered)]


@pytest.mark.parametrize(
    "program",
    [
        changed_after_its_activation,
        added_into_an_input,
        added_into_shared_memory,
        returned_by_a_function,
        a_frame_that_is_refilled,
        a_hook_that_keeps_the_storage,
        without_buffers,
        an_empty_batch,
        any_momentum,
        profiled,
        after_a_reentrant_checkpoint,
        a_tensor_from_inside_a_transform,
        a_gradient_without_memory,
        a_late_hook,
        the_input_changes_before_the_activation,
        only_the_gradient_of_z,
        strides_of_single_dimensions,
    ],
    ids=lambda program: program.__name__,
)
@pytest.mark.parametrize("recompute", [False, True])
def test_unusual_programs(program, recompute):
    assert_twins(program, recompute=recompute)


@pytest.mark.parametrize("recompute", [False, True])
def test_two_threads_on_one_retained_graph(recompute):
    stock, x = chain(), torch.randn(4, 3, 5, 5, requires_grad=True)
    fused, start = bt.fuse(copy.deepcopy(stock), recompute), threading.Barrier(2)
    outputs = [(torch.manual_seed(0), model(x))[1] for model in (fused, stock)]

    def passes(scale):
        dy = torch.full_like(x, scale).cumsum(0)
        want = grad(outputs[1], x, dy, retain_graph=True)
        start.wait()
        for _ in range(300):
            same(grad(outputs[0], x, dy, retain_graph=True), want)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(passes, [1.0, -3.0]))


def test_batched_gradients_of_a_large_tensor():
    def program(model, x):
        def summed(x):
            return model[:3](x).sin().sum((0, 2, 3))

        return torch.autograd.functional.jacobian(summed, x, vectorize=True)

    assert_twins(program, shape=(4, 3, 64, 64))


@pytest.mark.parametrize("change", [bt.fuse, bt.convert])
@pytest.mark.parametrize("training", [False, True])
def test_vmap_over_an_ensemble(change, training):
    members = [chain()[:3].train(training) for _ in range(3)]
    x, found = torch.randn(4, 3, 5, 5).to(memory_format=torch.channels_last), []
    for ensemble in [change(copy.deepcopy(each)) for each in members], members:
        state = torch.func.stack_module_state(ensemble)
        y = torch.vmap(lambda state, m=ensemble[0]: torch.func.functional_call(m, state, x))(state)
        found.append((y, grad(y.sin().sum(), list(state[0].values())), state))
    same(*found)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.sweep
def test_compiled_autograd_after_an_eager_forward(recompute):
    def program(model, x):
        y = model(x)
        with torch._dynamo.compiled_autograd._enable(
            torch.compile(backend="aot_eager", fullgraph=True)
        ):
            return trained(y)

    assert_twins(program, recompute=recompute)


def test_a_models_own_hooks_enter_and_leave_saved_tensor_hooks():
    def program(model, x):
        hooks = save_on_cpu()
        with (
            model.register_forward_pre_hook(lambda *_: hooks.__enter__()),
            model.register_forward_hook(lambda *_: hooks.__exit__()),
        ):
            y = trained(model(x))
        return y, torch.func.grad(torch.sum)(x)  # This refuses to run while any hooks are in force.

    assert_twins(program, recompute=True)


def test_a_function_mode_sees_the_stock_model():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 2 if func is F.batch_norm else result

    def program(model, x):
        plain = model(x)
        with Doubling():
            return trained(model(x) + plain)

    assert_twins(program)


def test_what_bnorm_refuses_is_left_to_pytorch():
    model = bt.fuse(chain())
    with pytest.raises(RuntimeError, match="running_mean should contain 4 elements not 3"):
        model[1](torch.ones(2, 4, 2, 2))


def names_in(model):
    torch.save(model, file := io.BytesIO())
    data = torch._C.PyTorchFileReader(io.BytesIO(file.getvalue())).get_record("data.pkl")
    names = {text for code, text, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    return {name for name in names if "bnorm" in name}


@pytest.mark.parametrize("recompute", [False, True])
def test_a_pickle_names_only_the_package(recompute):
    model = bt.fuse(nn.Sequential(network()[:3], NormAct(8)), recompute)
    model(torch.randn(2, 3, 8, 8))
    assert names_in(model) == {"bnorm.torch BatchNorm2d", "bnorm.torch new_patched"}
    model[0][1] = model[1] = nn.Identity()
    assert names_in(model) == set()


def test_a_layer_that_is_its_own_fsdp_unit(tmp_path):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        stock, x = chain().eval(), torch.randn(4, 3, 5, 5)
        fused = bt.fuse(copy.deepcopy(stock))
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        for unit in fused[1], fused:
            fully_shard(unit, mesh=mesh)
        same(*(trained(model(x)) for model in (fused, stock)))
        same(fused[1].weight.grad.full_tensor(), stock[1].weight.grad)
        assert fusions(fused) == [None, "relu"]
        assert "FSDP" in bt.report(fused)[0].reason
    finally:
        torch.distributed.destroy_process_group()


def test_tracing_by_fx_warns_of_passes_that_miss_the_layers():
    model, x = bt.fuse(chain().eval()), torch.randn(4, 3, 5, 5)
    with pytest.warns(RuntimeWarning, match="bnorm.torch.revert"):
        traced = fx.symbolic_trace(model)
    same(step(traced, traced, x), step(model, model, x))
