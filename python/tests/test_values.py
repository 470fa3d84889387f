import collections
import dataclasses
import gc
import os
import random
import threading

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import Probe, config, eventually, fails
from tensordict import TensorDict

import rankwise as rw

MIB = 1 << 20


@pytest.fixture(scope="module")
def probe(three):
    return three.spawn(Probe)


@dataclasses.dataclass(frozen=True)
class Batch:
    labels: list
    columns: dict


def mapping_of(array):
    """The line of /proc/self/maps that has the array's first byte."""
    address = array.data_ptr() if hasattr(array, "data_ptr") else array.ctypes.data
    with open("/proc/self/maps") as maps:
        return next(line for line in maps if address in range(*(int(end, 16) for end in line.split()[0].split("-"))))


def segment_of(array):
    line = mapping_of(array)
    assert "rankwise-buffer" in line
    return line.split()[4]


def read_only(array):
    array.flags.writeable = False
    return array


ARRAYS = {
    "matrix": np.arange(60_000, dtype=np.float32).reshape(300, 200),
    "fortran": np.asfortranarray(np.arange(60_000).reshape(300, 200)),
    "strided": np.arange(60_000).reshape(300, 200)[::-2, 3::7],
    "read-only": read_only(np.arange(10)),
    "broadcast": np.broadcast_to(np.arange(3), (4, 3)),
    "unaligned": np.arange(17, dtype=np.uint8)[1:].view(np.int64),
    "scalar": np.array(2.5),
    "empty": np.empty((0, 3), np.int16),
    "big-endian": np.arange(5, dtype=">u4"),
    "times": np.array(["2026-01-01"], "datetime64[ms]"),
    "records": np.array([(1, b"ab")], [("a", "i2"), ("b", "S2")]),
    "text": np.array(["é", "long"]),
    "objects": np.array([{1}, None]),
}


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_an_array_arrives_equal_and_writable(probe, array):
    back = probe.echo(array)
    assert (back.dtype, back.shape, back.tolist()) == (array.dtype, array.shape, array.tolist())
    assert back.flags.writeable and back.flags.aligned and probe.one(lambda got: got.flags.writeable, array)


def test_arrays_of_one_size_keep_their_own_dtype_shape_and_values(probe):
    for first in 0, 1:
        for dtype in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]:
            for shape in (6,), (2, 3), (3, 2):
                array = np.arange(first, first + 6).astype(dtype).reshape(shape)
                np.testing.assert_array_equal(probe.echo(array), array, strict=True)


def test_scalars_and_lists_of_them_arrive_as_they_were(probe):
    numbers = [0, -1, 2**31 - 1, -(2**31), 2**31, 2**70, -0.0, 0.1, float("inf"), True, False, None]
    texts = ["", ".", "é😀", "a" * 255, "a" * 256, "\udce9", b"bytes"]
    for value in *numbers, *texts, [], numbers[:4], numbers[6:], numbers, texts[:4], texts, [[1]]:
        assert repr(probe.echo(value)) == repr(value)


TENSORS = {
    "bfloat16": torch.arange(50_000).bfloat16(),
    "transposed": torch.arange(6.0).reshape(2, 3).T,
    "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "expanded": torch.ones(1).expand(4),
    "scalar": torch.tensor(True),
    "empty": torch.empty(0, 2, dtype=torch.int8),
    "conjugate": torch.tensor([1 + 2j]).conj(),
    "parameter": torch.nn.Parameter(torch.ones(3)),
    "computed": torch.ones(3, requires_grad=True) * 2,
    "sparse": torch.eye(3).to_sparse(),
}


@pytest.mark.parametrize("tensor", TENSORS.values(), ids=TENSORS)
def test_a_tensor_arrives_equal(probe, tensor):
    back = probe.echo(tensor)
    assert (type(back), back.requires_grad, back.layout) == (type(tensor), tensor.requires_grad, tensor.layout)
    torch.testing.assert_close(back, tensor, rtol=0, atol=0, check_stride=tensor.ndim == 4)


def test_a_model_arrives_with_tied_weights_and_trains(probe):
    model = torch.nn.Sequential(torch.nn.Linear(100, 100), torch.nn.Linear(100, 100))
    model[1].weight = model[0].weight

    def step(model):
        model(torch.ones(100)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return model

    trained = probe.one(step, model)
    assert trained[0].weight is trained[1].weight and not torch.equal(trained[0].weight, model[0].weight)
    torch.testing.assert_close(trained.state_dict(), step(model).state_dict())


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_a_write_to_a_shared_array_is_seen_by_no_other_process_or_later_call(probe, make):
    def write(array):
        if rw.context().rank == 0:
            array[::1000] = -1
        rw.context().comm.barrier()
        return float(array[0]), float(array[1]), segment_of(array)

    segments = set()
    for number in range(8):
        array = make(MIB) + number
        first, *others = probe.run(write, array)
        assert first[:2] == (-1, number) and others == [(number, number, first[2])] * 2
        assert probe.run(lambda array: float(array[1000]), array) == [number] * 3
        segments.add(first[2])
    assert len(segments) < 8, "no segment was used twice"


def test_an_array_that_is_kept_keeps_its_values(probe):
    kept = [probe.one(lambda number: np.full(100_000, number), number) for number in range(700)]
    assert all((array == number).all() for number, array in enumerate(kept))


def test_an_unchanged_array_goes_on_without_a_copy_and_a_changed_one_with_its_change(probe):
    def change(array):
        array[-1] = 5
        return segment_of(array), array

    segment, back = probe.one(lambda array: (segment_of(array), array), np.ones(MIB))
    assert segment_of(back) == segment
    segment, back = probe.one(change, back)
    assert segment_of(back) != segment and back[-1] == 5


def test_many_tensors_inside_other_values_share_one_segment(probe):
    tensors = {str(number): torch.full((4, 100), number) for number in range(500)}
    value = Batch([np.ones(3)], {"plain": tensors, "nested": TensorDict(tensors, [4])})
    back = probe.echo(value)
    leaves = [back.labels[0], *back.columns["plain"].values(), *back.columns["nested"].values()]
    assert segment_of(leaves[0]) == segment_of(leaves[250]) == segment_of(leaves[-1])
    assert all(leaf.data_ptr() % 64 == 0 for leaf in leaves[1:]) and (back.columns["nested"]["499"] == 499).all()


def test_only_a_view_travels():
    with rw.Cluster(config({"max_message": "1MiB"}, default={"ranks": 1})) as cluster:
        probe = cluster.spawn(Probe)
        large = np.arange(MIB)
        for whole in large, torch.from_numpy(large), pa.table({"a": large}), TensorDict({"a": large}, [MIB]):
            assert len(probe.echo(whole[5:10])) == 5
            with fails("TOO_LARGE", "max_message"):
                probe.echo(whole)
        with fails("TOO_LARGE", "the result"):
            probe.one(np.ones, MIB)


def test_a_shared_argument_is_pickled_once(probe):
    class Counted:
        times = 0

        def __reduce__(self):
            Counted.times += 1
            return int, ()

    assert probe.run(str, Counted()) == ["0"] * 3
    assert probe.mapped(lambda items, _: items, [1, 2, 3], Counted()) == [1, 2, 3]
    assert Counted.times == 2


def batches(count):
    numbers = np.arange(count * 2, dtype=np.int16).reshape(count, 2)
    tensor = torch.from_numpy(numbers)
    table = pa.table({"number": numbers[:, 0].copy(), "text": pa.array(map(str, range(count)), pa.string())})
    return [
        list(range(count)),
        numbers,
        tensor,
        TensorDict({"a": tensor, "b": {"c": tensor + 1}}, [count]),
        table,
        pa.record_batch([numbers[:, 1].copy()], ["number"]),
        collections.OrderedDict(a=numbers, b=list(range(count))),
        Batch(list(range(count)), {"pixels": tensor}),
    ]


def contents(batch):
    """Type, dtype, shape and values."""
    if isinstance(batch, TensorDict):
        return batch.batch_size, contents(batch.to_dict())
    if isinstance(batch, dict):
        return type(batch), {name: contents(column) for name, column in batch.items()}
    if isinstance(batch, Batch):
        return Batch, contents(vars(batch))
    if hasattr(batch, "schema"):
        return type(batch), batch.schema, batch.to_pydict()
    return (type(batch), batch.dtype, batch.shape, batch.tolist()) if hasattr(batch, "dtype") else batch


def test_cutting_and_joining_gives_each_kind_of_batch_back(probe):
    for count in 0, 1, 3, *random.Random(1).sample(range(4, 5000), 3):
        for batch in batches(count):
            assert contents(probe.mapped(lambda part: part, batch)) == contents(batch)


def test_empty_parts_keep_their_dtype_and_shape(probe):
    for batch, empty in zip(batches(1), batches(0), strict=True):
        assert [contents(part) for part in probe.parts(batch)] == [contents(batch), contents(empty), contents(empty)]


def test_what_is_no_batch_goes_whole(probe):
    for value in "abc", b"abc", (1, 2, 3), {}, None, np.array(1), {"a": [1, 2, 3], "b": 1}, Batch([1, 2, 3], {}):
        assert probe.mapped(lambda items, value: [value for _ in items], [1, 2, 3], value) == [value] * 3
    with fails("ARGUMENT", "`batch`: its `a` has 1 items, but its `b` has 2"):
        probe.parts({"a": [1], "b": [1, 2]})
    with fails("ARGUMENT", "no argument to cut; in `batch`, `rate`: a value of type `float`", "register_split"):
        probe.parts({"a": [1], "rate": 0.5})


def test_results_are_joined_field_by_field_or_refused_by_name(probe):
    Pair = collections.namedtuple("Pair", "numbers texts")
    joined = probe.mapped(lambda items: Pair(np.array(items), [str(item) for item in items]), [1, 2])
    assert type(joined) is Pair and (joined.numbers.dtype, joined.texts) == (np.int64, ["1", "2"])
    assert probe.mapped(lambda items: items or None, [1, 2]) == [1, 2]
    assert probe.mapped(lambda items: None, [1, 2]) is None
    filtered = probe.mapped(lambda items: {"ids": np.array([item for item in items if item])}, [0, 2**60 + 1, 0])
    assert filtered["ids"].tolist() == [2**60 + 1]
    with fails("METHOD", "cannot be joined", "`loss`: a value of type `float` is no batch"):
        probe.mapped(lambda items: {"items": items, "loss": 0.5}, [1, 2, 3])
    with fails("METHOD", "some parts are `None`"):
        probe.mapped(lambda items: items if items[0] < 3 else None, [1, 2, 3])


def test_sums_and_means(probe):
    total = probe.summed(lambda rank: (rank, [0.5, rank], np.array([True, False]), torch.ones(2), {"n": 1}))
    assert (total[:2], total[2].tolist(), total[3].tolist(), total[4]) == ((3, [1.5, 3]), [3, 0], [3, 3], {"n": 3})
    assert probe.averaged(np.mean, [1, 2, 3, 10]) == 4
    assert probe.averaged(lambda part: sum(part) / len(part) if part else float("nan"), [1, 2]) == 1.5
    mean = probe.averaged(lambda part: part.mean(0), torch.full((4, 2), 60_000, dtype=torch.float16))
    assert (mean.dtype, mean.tolist()) == (torch.float16, [60_000, 60_000])
    for make, text in [
        (lambda rank: np.array([100], np.int8), "overflows `int8`"),
        (lambda rank: torch.tensor(2**62), "overflows `torch.int64`"),
        (lambda rank: np.ones(rank + 1), "the shape (1,) and another the shape (2,)"),
        (lambda rank: "text", "type `str`"),
    ]:
        with fails("METHOD", text):
            probe.summed(make)


def test_a_registered_type_is_cut_and_joined_also_behind_a_remote(three):
    class Text:
        def __init__(self, letters):
            self.letters = letters

    def cut(text, sizes):
        letters = iter(text.letters)
        return [Text("".join(next(letters) for _ in range(size))) for size in sizes]

    rw.register_split(Text, lambda text: len(text.letters), cut, lambda parts: Text("".join(p.letters for p in parts)))
    probe = three.spawn(Probe)
    assert probe.mapped(lambda text: Text(text.letters[::-1]), Text("abcdef")).letters == "badcfe"
    remote = probe.one(lambda: rw.Remote(Text("abcd")))
    assert probe.mapped(lambda part: [part.fetch().letters], remote) == ["ab", "c", "d"]


def test_a_remote_is_cut_joined_and_fetched_from_its_owners(three, probe):
    rows = probe.mapped(lambda ranks: rw.Remote({"x": np.arange(100_000) + 100_000 * ranks[0]}), [0, 1, 2])
    with rw.Cluster(config(makers={"ranks": 3}, takers={"ranks": 2})) as cluster:
        makers, takers = (cluster.spawn_in(role, Probe) for role in ("makers", "takers"))
        made = makers.mapped(lambda ranks: rw.Remote(torch.arange(4) + 4 * ranks[0]), [0, 1, 2])
        assert takers.mapped(lambda part: [part.fetch().tolist()], made) == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]
        whole = makers.one(lambda: rw.Remote("text"))
        assert takers.run(lambda remote: remote.fetch(), whole) == ["text"] * 2
        with fails("ARGUMENT", "no batch"):
            takers.parts(whole)
        rw.testing.kill(makers, 0)
        with fails("WORKER_LOST", "compute it again", group="makers", rank=0):
            eventually(lambda: not whole.fetch())
    assert (rows.fetch()["x"] == np.arange(300_000)).all()
    with fails("ARGUMENT", "made in the driver"):
        probe.echo(rw.Remote([1]))
    with fails("METHOD", "cannot be kept in a `Remote`"):
        probe.one(lambda: rw.Remote(threading.Lock()))


def test_a_remotes_memory_goes_with_its_last_reference():
    def segments():
        links = (os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd"))
        return sum("rankwise-buffer" in link for link in links)

    with rw.Cluster(cpu=1) as cluster:
        probe = cluster.spawn(Probe)
        remote = probe.one(lambda: rw.Remote(np.ones(MIB)))
        assert probe.one(segments) == 1
        del remote
        gc.collect()
        eventually(lambda: probe.one(segments) == 0)
