"""Damages a model in ways that keep it readable, so that the damage reaches passes, compilers and kernels.

An edit that finds nothing to change raises IndexError, and `mutate` draws another.
"""

import contextlib

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

EDGES = [0, 0, 1, -1, -1, 2, -2, 3, 5, 7, 64, 65, -100, 1 << 16, 2**31 - 1, 2**31, -(2**31)]
EDGES += [1 << 40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, -1.0, 0.5, 1e-40, 1e10, 3e38, float("inf"), float("-inf"), float("nan")]
WORDS = [b"", b"\xff\xfe", b"SAME_UPPER", b"SAME_LOWER", b"VALID", b"reflect", b"linear", b"tanh", b"ij,jk", b"...->"]
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def nodes(model):
    return [node for holder in (*graphs(model.graph), *model.functions) for node in holder.node]


def tensors(model):
    held = [attribute.t for node in nodes(model) for attribute in node.attribute if attribute.HasField("t")]
    return held + [tensor for graph in graphs(model.graph) for tensor in graph.initializer]


def names(model):
    declared = [item.name for graph in graphs(model.graph) for item in (*graph.input, *graph.initializer)]
    return declared + [name for node in nodes(model) for name in node.output]


def changed(random, number):
    return random.choice(EDGES) if random.random() < 0.6 or abs(number) > 2**62 else number + random.choice([-1, 1])


def change_list(random, items, draw):
    """Replace, drop or add an item of a repeated field."""
    how = random.random()
    if not items or how < 0.15:
        items.append(draw(1))
    elif how < 0.3:
        del items[random.randrange(len(items)) :]
    else:
        position = random.randrange(len(items))
        items[position] = draw(items[position])


def fill_attribute(random, attribute):
    if attribute.type == AttributeProto.INT:
        attribute.i = changed(random, attribute.i)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = random.choice(FLOATS)
    elif attribute.type == AttributeProto.STRING:
        attribute.s = random.choice(WORDS)
    elif attribute.type == AttributeProto.INTS:
        change_list(random, attribute.ints, lambda old: changed(random, old))
    elif attribute.type == AttributeProto.FLOATS:
        change_list(random, attribute.floats, lambda _: random.choice(FLOATS))
    elif attribute.type == AttributeProto.STRINGS:
        change_list(random, attribute.strings, lambda _: random.choice(WORDS))


def attribute_value(random, model, feeds):
    fill_attribute(random, random.choice([attribute for node in nodes(model) for attribute in node.attribute]))


def attribute_form(random, model, feeds):
    node = random.choice([node for node in nodes(model) if node.attribute])
    attribute = random.choice(node.attribute)
    if random.random() < 0.5:
        node.attribute.remove(attribute)
    else:
        attribute.type = random.choice(AttributeProto.AttributeType.values())


def new_attribute(random, model, feeds):
    node = random.choice([node for node in nodes(model) if onnx.defs.has(node.op_type, node.domain)])
    known = onnx.defs.get_schema(node.op_type, node.domain).attributes
    name = random.choice(sorted(set(known) - {attribute.name for attribute in node.attribute}))
    attribute = node.attribute.add(name=name, type=int(known[name].type))
    attribute.ints.extend([1] * random.choice([1, 2, 2, 4]) if attribute.type == AttributeProto.INTS else [])
    fill_attribute(random, attribute)


def changed_array(random, array):
    """An array with another element, shape or type."""
    array, how = np.array(array), random.random()
    if how < 0.5 and array.size and array.dtype.kind in "iuf":
        position = random.randrange(array.size)
        new = random.choice(FLOATS) if array.dtype.kind == "f" else changed(random, int(array.flat[position]))
        with np.errstate(all="ignore"):
            array.flat[position] = np.array(new).astype(array.dtype)
    elif how < 0.9:
        shape = list(array.shape)
        change_list(random, shape, lambda old: random.choice([0, 1, max(old - 1, 0), old + 1, 2 * old]))
        array = np.resize(array, shape) if array.dtype.kind != "O" else np.full(shape, "a", object)
    elif array.dtype.kind in "iufb":
        with np.errstate(all="ignore"):
            array = array.astype(random.choice(["f2", "f4", "f8", "i1", "u1", "i4", "i8", "?"]))
    return array


def tensor_content(random, model, feeds):
    """Integer constants are the shapes, axes and indices, so they are favoured."""
    found = tensors(model)
    integers = [tensor for tensor in found if tensor.data_type in (TensorProto.INT64, TensorProto.INT32)]
    tensor = random.choice(integers if integers and random.random() < 0.6 else found)
    with contextlib.suppress(ValueError, TypeError, KeyError, MemoryError):  # An earlier edit may have broken it.
        tensor.CopyFrom(numpy_helper.from_array(changed_array(random, numpy_helper.to_array(tensor)), tensor.name))


def tensor_header(random, model, feeds):
    tensor, how = random.choice(tensors(model)), random.randrange(4)
    if how == 0:
        change_list(random, tensor.dims, lambda old: changed(random, old))
    elif how == 1:
        tensor.data_type = random.randrange(-1, 32)
    elif how == 2:
        tensor.raw_data = tensor.raw_data[: random.randrange(len(tensor.raw_data) + 1)]
    else:
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key=random.choice(["location", "offset", "length"]), value=random.choice(["-1", "w"]))


def feed(random, model, feeds):
    """The input's declaration follows, or the feed would be refused at the door."""
    value = random.choice([value for value in model.graph.input if isinstance(feeds.get(value.name), np.ndarray)])
    array = feeds[value.name] = changed_array(random, feeds[value.name])
    shape = random.choice([array.shape, None, [None] * array.ndim])
    value.type.CopyFrom(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), shape))


def freeze_input(random, model, feeds):
    value = random.choice([value for value in model.graph.input if isinstance(feeds.get(value.name), np.ndarray)])
    model.graph.initializer.append(numpy_helper.from_array(feeds.pop(value.name), value.name))
    model.graph.input.remove(value)


def declaration(random, model, feeds):
    graph = random.choice(list(graphs(model.graph)))
    graph.value_info.add(name=random.choice(names(model)))
    declared = random.choice([*graph.input, *graph.output, *graph.value_info]).type.tensor_type
    if random.random() < 0.4:
        declared.elem_type = random.randrange(30)
    elif declared.shape.dim and random.random() < 0.7:
        dimension = random.choice(declared.shape.dim)
        dimension.dim_value = changed(random, dimension.dim_value)
    else:
        declared.shape.dim.add(dim_param="n")


def wiring(random, model, feeds):
    node = random.choice(nodes(model))
    change_list(random, random.choice([node.input] * 3 + [node.output]), lambda _: random.choice(["", *names(model)]))


def interface(random, model, feeds):
    graph = random.choice(list(graphs(model.graph)))
    side = random.choice([graph.input, graph.output, graph.output])
    if side and random.random() < 0.4:
        del side[random.randrange(len(side))]
    else:
        side.add(name=random.choice(names(model)))


def operator(random, model, feeds):
    node = random.choice(nodes(model))
    node.op_type = random.choice(random.choice([OPERATORS, [other.op_type for other in nodes(model)]]))
    if random.random() < 0.7:
        del node.attribute[:]


def version(random, model, feeds):
    if random.random() < 0.2:
        model.ir_version = changed(random, model.ir_version)
    else:
        random.choice(model.opset_import).version = random.choice([random.randrange(32), random.choice(EDGES)])


def damaged_bytes(random, data):
    damaged = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 8])):
        start = random.randrange(len(damaged))
        damaged[start : start + random.choice([1, 1, 1, 0, 4])] = random.randbytes(1)
    return bytes(damaged[: random.randrange(len(damaged))] if random.random() < 0.1 else damaged)


EDITS = {
    attribute_value: 6,
    attribute_form: 2,
    new_attribute: 3,
    tensor_content: 6,
    tensor_header: 1,
    feed: 6,
    freeze_input: 3,
    declaration: 2,
    wiring: 2,
    interface: 1,
    operator: 2,
    version: 1,
}


def mutate(random, original, feeds):
    """A damaged model's bytes, its feeds, and the names of the edits."""
    model, feeds, made = onnx.ModelProto(), dict(feeds), []
    model.CopyFrom(original)
    if random.random() < 0.3:  # Undeclared outputs send the model through shape inference.
        for output in model.graph.output:
            output.ClearField("type")
    if random.random() < 0.12:
        return damaged_bytes(random, model.SerializeToString()), feeds, ["bytes"]
    wanted = random.choice([1, 1, 1, 2, 2, 3])
    while len(made) < wanted:
        (edit,) = random.choices(list(EDITS), list(EDITS.values()))
        with contextlib.suppress(IndexError):
            edit(random, model, feeds)
            made.append(edit.__name__)
    return model.SerializeToString(), feeds, made
