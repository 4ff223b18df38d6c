"""Each kernel of the device is the CPU's, on the same memory."""

from functools import cache, partial

import torch
from torch._decomp import decomposition_table

from simulated import rules
from simulated.device import APPLE, CPU_KEY, each, noise, on_device, on_host, state, tensors, wait

aten = torch.ops.aten
fallback, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")


@cache
def on_the_cpu(op):
    """It takes host tensors, and draws the device's noise."""

    def with_own_noise(*args, **kwargs):
        hosts = torch.get_rng_state()
        torch.set_rng_state(noise.get_state())
        result = op(*args, **kwargs)
        noise.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)
        return result

    def with_numbers(*args, **kwargs):
        """torch hands over a number that it has wrapped in a tensor as a plain one, which needs another overload."""
        return (op if all(torch.is_tensor(args[place]) for place in places) else op.overloadpacket)(*args, **kwargs)

    if torch.Tag.nondeterministic_seeded in op.tags:
        return with_own_noise
    arguments = enumerate(op._schema.arguments)
    places = [place for place, each in arguments if str(each.type) == "Tensor" and not each.kwarg_only]
    return op if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__) else with_numbers


@cache
def written_by(op):
    """The places and names of the arguments that it changes."""
    unmarked = ("running_mean", "running_var") if op is aten.native_batch_norm.default else ()
    arguments = enumerate(op._schema.arguments)
    return [(place, each.name) for place, each in arguments if each.is_write or each.name in unmarked]


def kernel(op, *args, **kwargs):
    if APPLE:
        kwargs.pop("found_inf", None)
    given = tensors(*args, *kwargs.values())
    if op is not aten.copy_.default:
        rules.check(op, args, given)
    views = {id(tensor): on_host(tensor) for tensor in given}
    changed = tensors(*(args[place] if place < len(args) else kwargs.get(name) for place, name in written_by(op)))
    written = {id(views[id(tensor)]): tensor for tensor in changed}
    host_args = each(lambda tensor: views[id(tensor)], args)
    host_kwargs = dict(zip(kwargs, each(lambda tensor: views[id(tensor)], list(kwargs.values())), strict=True))
    if "device" in host_kwargs:
        host_kwargs["device"] = "cpu"
    if state.recording:
        state.recording.undo += [(view, view.clone()) for view in views.values() if id(view) in written]
    result = on_the_cpu(op)(*host_args, **host_kwargs)
    if state.recording:
        fixed = each(lambda tensor: tensor.clone() if tensor.is_cpu else views[id(tensor)], args)  # scalars by value
        state.recording.steps.append((partial(on_the_cpu(op), *fixed, **host_kwargs), tensors(result)))
    for tensor in changed:
        if views[id(tensor)].shape != tensor.shape and not tensor.is_cpu:  # an `out` that was resized
            on_device(views[id(tensor)], into=tensor)
    return each(lambda tensor: written[id(tensor)] if id(tensor) in written else on_device(tensor), result)


def copy(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu and (state.recording or not non_blocking):
        wait("a copy to the host" if source.is_sim else "a copy from the host")
    if APPLE and non_blocking and source.is_cpu:
        raise RuntimeError("on Apple's GPU, a copy that does not block may read host memory that has been freed")
    return kernel(aten.copy_.default, target, source)


def resize(tensor, size, **kwargs):
    if tensor.shape == tuple(size):
        return tensor
    return on_device(on_host(tensor).clone().resize_(size, **kwargs), into=tensor)


def allocate(op, *args, **kwargs):
    return on_device(op(*args, **kwargs | {"device": "cpu", "pin_memory": None}))


def register(key, names, function):
    """function(op, *arguments) for each of these ops of aten."""
    for name in names.split():
        packet, _, overload = name.partition(".")
        library.impl(name, partial(function, getattr(getattr(aten, packet), overload or "default")), key)


fallback.fallback(kernel, "PrivateUse1")
library.impl("_copy_from", copy, "PrivateUse1")
library.impl("resize_", resize, "PrivateUse1")
register("PrivateUse1", "empty.memory_format empty_strided", allocate)
VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex set_.source_Tensor"
VIEWS += " set_.source_Storage set_.source_Storage_storage_offset"
register("PrivateUse1", VIEWS, lambda op, *args: op._op_dk(CPU_KEY, *args))
WHOLE = "convolution convolution_backward native_layer_norm native_group_norm mse_loss smooth_l1_loss index.Tensor"
register("PrivateUse1", WHOLE, kernel)  # torch would take these apart in ways that no GPU does
RECURRENT = "lstm.data gru.input gru.data"  # torch would ask for fused cells, which the CPU lacks
register("AutogradPrivateUse1", RECURRENT, lambda op, *args: decomposition_table[op](*args))


def lstm(op, inputs, hidden, *rest):
    """torch 2.11's decomposition gives the new state one dimension too many."""
    outputs, *new = decomposition_table[op](inputs, hidden, *rest)
    return outputs, *(after.view_as(before) for after, before in zip(new, hidden, strict=True))


def cell(layer, inputs, hidden, *weights):
    """One step of that layer."""
    weights = tensors(*weights)
    settings = len(weights) == 4, 1, 0.0, False, False, False  # biases, layers, dropout, and three switches
    _, *new = layer(inputs[None], each(lambda tensor: tensor[None], hidden), weights, *settings)
    return tuple(tensor[0] for tensor in new) if len(new) > 1 else new[0][0]


register("AutogradPrivateUse1", "lstm.input", lstm)
library.impl("lstm_cell", partial(cell, torch.lstm), "AutogradPrivateUse1")
library.impl("gru_cell", partial(cell, torch.gru), "AutogradPrivateUse1")


def flatten_parameters(layer):
    """As under cuDNN, the weights move."""
    for weight in layer._flat_weights:
        if weight.is_sim:
            weight.data = weight.detach().clone()


torch.nn.RNNBase.flatten_parameters = flatten_parameters


# ---- Autocast, with the commonest of CUDA's casts ----


def cast(dtype, op, *args, **kwargs):
    def convert(tensor):
        eligible = tensor.is_sim and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype("sim")) if eligible else tensor

    args, kwargs = each(convert, (args, kwargs))
    with torch.autocast("sim", enabled=False):
        return op(*args, **kwargs)


NARROW = "linear matmul mm bmm addmm baddbmm einsum conv1d conv2d scaled_dot_product_attention"
WIDE = "layer_norm group_norm nll_loss mse_loss huber_loss cross_entropy_loss softmax.int log_softmax.int"
fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
register("AutocastPrivateUse1", NARROW, partial(cast, None))
register("AutocastPrivateUse1", WIDE, partial(cast, torch.float32))
