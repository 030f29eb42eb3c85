import collections
import dataclasses
import threading
import types

import pytest
import torch

from asp.graph.nested import copy_nested, named_tensors, tensors_in

Pair = collections.namedtuple("Pair", ["first", "second"])


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    first: object
    second: object


CONTAINERS = {
    "tuple": lambda a, b: (a, 1, b),
    "list": lambda a, b: [a, [None, b]],
    "deque": lambda a, b: collections.deque([a, b]),
    "namedtuple": Pair,
    "dict": lambda a, b: {"first": a, "text": "x", "second": b},
    "mapping": lambda a, b: collections.UserDict(first=a, second=b),
    "dataclass": Frozen,
    "namespace": lambda a, b: types.SimpleNamespace(first=a, second=b),
}


@pytest.mark.parametrize("inner", CONTAINERS)
@pytest.mark.parametrize("outer", CONTAINERS)
def test_tensors_are_found_in_order_and_copied_in_any_nesting(outer, inner):
    tensors = [torch.full((2,), float(value), requires_grad=True) for value in range(3)]
    value = CONTAINERS[outer](tensors[0], CONTAINERS[inner](*tensors[1:]))
    duplicate = copy_nested(value)
    assert type(duplicate) is type(value)
    torch.testing.assert_close(tensors_in(duplicate), tensors)
    for tensor in tensors_in(duplicate):
        tensor.fill_(9)  # This would raise if the copy were not detached.
    assert list(map(id, tensors_in(value))) == list(map(id, tensors))
    assert [tensor[0].item() for tensor in tensors] == [0, 1, 2]


def test_a_tensor_is_named_by_the_key_or_field_that_directly_holds_it():
    x = torch.ones(1)
    value = {"ids": x, "list": [x], "pair": Pair(x, {"mask": x})}
    assert [name for name, _ in named_tensors(value, "outer")] == ["ids", None, "first", "mask"]
    assert [name for name, _ in named_tensors(x, "outer")] == ["outer"]


def test_a_cycle_is_walked_once_and_closed_in_the_copy():
    whole = types.SimpleNamespace(x=torch.ones(1))
    whole.part = types.SimpleNamespace(owner=whole)
    duplicate = copy_nested(whole)
    assert len(tensors_in(whole)) == 1
    assert duplicate.part.owner is duplicate and duplicate.x is not whole.x


def test_copies_go_to_the_device():
    duplicate = copy_nested({"x": [torch.ones(2)]}, torch.device("meta"))
    assert duplicate["x"][0].is_meta


def test_an_unknown_object_is_copied_only_if_it_holds_tensors_and_can_be():
    class Holder:
        def __init__(self, **attributes):
            vars(self).update(attributes)

    plain, locked = Holder(size=3), Holder(x=torch.ones(1), lock=threading.Lock())
    assert copy_nested(plain) is plain and copy_nested(locked) is locked
    holder = Holder(x=torch.ones(1))
    copy_nested(holder).x.zero_()
    assert holder.x == 1
