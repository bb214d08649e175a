"""A BatchNorm whose result waits for its first use, and the uses that merge with it.

Which nodes enter the graph, and what they save, depends on the model's code alone. A layer's guess
only decides what is computed ahead, so checkpointing's second forward always matches its first.
"""

from typing import Any

import torch
from torch import Tensor

from bnorm.arrays.torch_tensors import is_dense
from bnorm.call import run, stages
from bnorm.definition import activations
from bnorm.definition.activations import Activation
from bnorm.definition.operands import Inputs, Options
from bnorm.torch import eager, gpu, internals
from bnorm.torch.batches import Batch
from bnorm.torch.fusion import nodes, recompute, spellings, tensors
from bnorm.torch.fusion.habits import ADD, ANOTHER_LAYER, VALUES, Habit
from bnorm.torch.fusion.recipes import Recipe
from bnorm.torch.fusion.tensors import Filled, Open, Pending, Watched

NO_STAGES = "no back end for its device and type can run the stages apart"
_VARIED = "with a mask, ghost batches or renormalization, only its own activation= fuses"
_UNSEEN = "its output was not used, or went straight to TorchScript or an autograd function"
_is_traced, _in_inference_mode = torch.compiler.is_dynamo_compiling, torch.is_inference_mode_enabled


def plain(value: Any) -> Any:
    if isinstance(value, Open):
        tensors.settle(value, "batch_norm")
    return value.view_as(value) if type(value) is Filled else value


def _against_waiting(
    inputs: Inputs, options: Options, batch: Batch | None, habit: Habit
) -> str | None:
    x = inputs[0]
    if habit.feeds_compiler or not internals.subclasses_are_asked():
        return "it runs in compiled code or in a subclass's, or its output goes to compiled code"
    if batch is not None and batch.repeat is not None:  # whose guard covers the rest
        return None
    if torch.is_inference_mode_enabled() or x.is_inference():
        return "under inference_mode a change to its input would go unnoticed; use no_grad"
    if not (is_dense(x) and x.numel()):
        return "its input is empty, sparse or in an unusual order"
    return None if gpu.can_stage(inputs, options) else NO_STAGES


def _with_own_options(
    inputs: Inputs, options: Options, batch: Batch | None, habit: Habit
) -> Tensor:
    own = activations.parse(options.activation)
    habit.begin("" if options.variation is None else _VARIED)
    habit.added, habit.activation = inputs.residual is not None, own.name if own else None
    y = eager.forward(inputs, options, batch)
    node: Any = y.grad_fn
    is_remakable = node is not None and inputs.residual is None and is_dense(inputs.x)
    is_remakable = is_remakable and options.variation is None
    if is_remakable and (source := recompute.source(inputs.x, node.tape, habit)):
        source.made(y, own)
    return y


def normalize(inputs: Inputs, options: Options, batch: Batch | None, habit: Habit) -> Tensor:
    x, weight, bias, _, _, residual = inputs
    if residual is not None or options.activation is not None or options.variation is not None:
        return _with_own_options(inputs, options, batch, habit)
    if reason := _against_waiting(inputs, options, batch, habit):
        habit.begin(reason)
        return eager.forward(inputs, options, batch)

    habit.begin(_UNSEEN)
    use = VALUES if habit.inputs_change else habit.after_norm.expected()
    needs_grad, keeps_x = eager.needs_gradient(inputs), batch is not None or eager.needs_x(inputs)
    ahead = z = None
    if use is VALUES:
        z, tape, joined = eager.compute(inputs, options, batch)
    elif isinstance(use, Activation) and (keeps_x or not needs_grad or eager.gradient_from_y(use)):
        activated = run.record(Options, (*options[:2], use, None, None))
        y, whole, joined = eager.compute(inputs, activated, batch)
        ahead, tape = (use, y, whole), stages.followed_by(whole, None, False)
    else:
        _, tape, joined = eager.compute(inputs, options, batch, "moments")
        if isinstance(use, Activation):
            y, z = stages.apply(tape, x, None, use, keep_z=True)
            ahead = use, y, stages.followed_by(tape, use, False)

    z = internals.without_memory(Pending, x) if z is None else z
    norm = None
    if needs_grad:
        z = eager.attach(x, weight, bias, None, (z, tape, joined, keeps_x, None))
        with internals.without_subclasses():
            norm = z.grad_fn
    recipe = Recipe(habit, nodes.Link(tape, norm, False), x, None, keeps_x)
    recipe.ahead = ahead
    if needs_grad:
        recipe.source = recompute.source(x, tape, habit)
    return tensors.open_up(z, recipe)


def _is_fresh(z: Any, in_place: bool) -> bool:
    """Whether z is still what its recipe says, and may be the subject of a fused operation."""
    if not isinstance(z, Open) or z.recipe.is_used or internals.version(z):
        return False
    if (z.requires_grad and not torch.is_grad_enabled()) or z.recipe.has_left_its_stream():
        return False
    return not in_place or _is_private(z)


def _is_private(tensor: Tensor) -> bool:
    """A write in place is then the same as taking another tensor's place."""
    has_memory = type(tensor) is not Pending
    return internals.holders(tensor) == 1 and (not has_memory or internals.owns_its_memory(tensor))


def _activate(z: Any, activation: Activation, in_place: bool) -> Tensor:
    recipe: Recipe = z.recipe
    link, needs_grad = recipe.link, z.requires_grad
    values = z.detach() if type(z) is Watched else None
    needs_gate = needs_grad and recipe.needs_gate
    keep_z = needs_gate and recipe.needs_z(activation)
    if recipe.ahead is not None and recipe.ahead[0] == activation:
        _, y, tape = recipe.ahead
    else:
        y, values = recipe.activate(values, activation, keep_z)
        tape = stages.followed_by(link.tape, activation, link.adds)
    recipe.is_used, recipe.ahead, recipe.habit.activation = True, None, activation.name
    recipe.guess.saw(activation)

    if recipe.source is not None:
        recipe.source.made(y, activation)
        recipe.source.made(values if keep_z else None, None)

    if needs_grad:
        # A hook may keep the object that is saved, so that is never one which `become` will change.
        source, gate = z, None
        if keep_z:
            source = gate = nodes.pass_on((values,), z)
        elif needs_gate:
            gate = y.detach()
        y = nodes.activate(source, (y, activation, link, tape, gate))
    if not in_place:
        return y
    link.z = None
    tensors.become(z, y)
    del z.recipe
    return z


def _fits(z: Tensor, residual: Any) -> bool:
    """Whether the sum is laid out and typed like z."""
    if type(residual) not in (Tensor, Watched, Pending, torch.nn.Parameter):
        return False
    if (residual.shape, residual.dtype, residual.device) != (z.shape, z.dtype, z.device):
        return False
    if residual.layout != torch.strided or residual.is_inference():
        return False
    strides = zip(z.shape, z.stride(), residual.stride(), strict=True)
    return all(size == 1 or mine == theirs for size, mine, theirs in strides)


def _add(z: Any, residual: Tensor, target: Any) -> Tensor:
    """`target` is z or the residual if the add is in place."""
    first: Recipe = z.recipe
    habit, tape = first.habit, first.link.tape
    own = z.detach() if type(z) is Watched else None
    is_sound = own is None or first.still_gives(own)
    link = nodes.Link(tape, first.link.norm, True)
    recipe = Recipe(habit, link, first.x, residual.detach(), first.keeps_x)
    recipe.stamp = first.stamp[0], recipe.stamp[1]
    if first.source is not None:
        recipe.source = first.source.plus(residual)

    use = VALUES if habit.inputs_change else habit.after_add.expected()
    needs_grad = torch.is_grad_enabled() and (z.requires_grad or residual.requires_grad)
    if own is not None and not is_sound:
        total = own + residual.detach()
    elif isinstance(use, Activation):
        y, total = recipe.make(use, needs_grad and recipe.needs_z(use))
        recipe.ahead = use, y, stages.followed_by(tape, use, True)
    else:
        total = recipe.make()[0]
    first.is_used, first.ahead, habit.added = True, None, True
    first.guess.saw(ADD)

    total = internals.without_memory(Pending, z) if total is None else total
    if needs_grad:
        total = nodes.pass_on((total,), z, residual)
    if target is not None:
        tensors.become(target, total)
        total = target
    return tensors.open_up(total, recipe)


def _try_add(first: Any, second: Any, in_place: bool) -> Tensor | None:
    for z, residual in (first, second), (second, first):
        if (
            _is_fresh(z, in_place and z is first)
            and z.recipe.residual is None
            and _fits(z, residual)
        ):
            tensors.settle(residual, ANOTHER_LAYER)
            if in_place and z is not first:
                is_leaf = first.requires_grad and (first.is_leaf or not torch.is_grad_enabled())
                if type(first) is not Tensor or is_leaf or not _is_private(first):
                    return None
            return _add(z, plain(residual), first if in_place else None)
    return None


def _on_activation(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    found = spellings.activation(func, args, kwargs)
    return _activate(args[0], *found) if found and _is_fresh(args[0], found[1]) else None


def _on_add(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    is_plain = spellings.is_plain_add(args, kwargs)
    return _try_add(args[0], args[1], spellings.ADDS[func]) if is_plain else None


def _on_dropout(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    return args[0] if spellings.drops_nothing(kwargs) else None


def _on_conversion(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    z, *rest = args
    if not all(isinstance(a, torch.dtype | torch.memory_format) for a in (*rest, *kwargs.values())):
        return None
    probe = torch.empty_strided(z.shape, z.stride(), dtype=z.dtype, device="meta")
    return z if func(probe, *rest, **kwargs) is probe else None


# Each gives the result of a use that needs none of z's own values, or else None.
_MERGES = dict.fromkeys(spellings.ACTIVATIONS, _on_activation)
_MERGES |= dict.fromkeys(spellings.ADDS, _on_add)
_MERGES |= dict.fromkeys(spellings.DROPOUTS, _on_dropout)
_MERGES |= dict.fromkeys(spellings.CONVERSIONS, _on_conversion)


def _on_use(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    with internals.without_subclasses():
        if _is_traced():  # a compiler must not follow the code below
            return func(*args, **kwargs)
        merge = _MERGES.get(func)
        if merge is not None and not (internals.is_intercepted() or _in_inference_mode()):
            if (result := merge(func, args, kwargs)) is not None:
                return result
        elif internals.compilation() is not None:
            # The compiler is looking at its input. Its code needs plain tensors, now and later.
            for value in internals.leaves((args, kwargs)):
                if isinstance(value, Open):
                    value.recipe.habit.feeds_compiler = True
        elif func in spellings.METADATA:
            return func(*args, **kwargs)
        found = [value for value in internals.leaves((args, kwargs)) if isinstance(value, Open)]
        if not found:  # it is inside something that cannot be searched, or was settled just now
            return func(*args, **kwargs)
        user = getattr(func, "__name__", "another function")
        if user == "__get__":
            user = getattr(func.__self__, "__name__", "a property")
        for value in found:
            tensors.settle(value, user)
    if user in tensors.READERS:
        args = plain(args[0]), *args[1:]
    return func(*args, **kwargs)


Watched.__torch_function__ = Pending.__torch_function__ = classmethod(_on_use)  # type: ignore[assignment]
