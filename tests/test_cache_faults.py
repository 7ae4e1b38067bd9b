"""Lengths, rows, page ids and positions that point outside their tensors."""

import copy

import pytest
import torch

from torch_attn_ops import kvcache, kvcache_with_lse

from .cache_cases import EVERY_FEATURE, LONG, SHORT, assert_unchanged, case, check, interpreting_short, short_and_long
from .cache_oracle import bits
from .cases import surrounded, uninterpreted

CAPACITY, PAGE, POSITIONS = 320, 16, 150
LARGEST, SMALLEST = 2**31 - 1, -(2**31)
FILLER = 3.0  # NaN would pass for the NaN that a faulty sequence must give
CACHED = 40, 160, 37
CACHES = {
    "plain": {},
    "flat": {"batch_idx": True, "leftpad": [1, 2, 0], "rotary_dim": 64, "rotary_seqlens": [0, 1, 2], "sinks": True},
    "paged": EVERY_FEATURE | {"leftpad": [1, 2, 0], "rotary_seqlens": [0, 1, 2], "window_size": (500, 1)},
}


def faults(arguments, new):
    """(argument, index, value): each makes the second sequence faulty, most of them by the least that does."""
    values = {
        "cache_seqlens": [CAPACITY - new + 1, -1, CAPACITY + 1, LARGEST, SMALLEST],
        "cache_batch_idx": [len(CACHED) + 2, -1, LARGEST, SMALLEST],
        "cache_leftpad": [CAPACITY + 1, -1, LARGEST, SMALLEST],
        "rotary_seqlens": [POSITIONS - max(new, 1) + 1, -1, LARGEST, SMALLEST],
    }
    found = [(name, 1, value) for name in values if name in arguments for value in values[name]]
    if "page_table" in arguments:
        row, last = int(arguments["cache_batch_idx"][1]), (CACHED[1] + new - 1) // PAGE
        ids = len(arguments["k_cache"]), -1, LARGEST, SMALLEST
        found += [("page_table", (row, (last, 0, 5)[n % 3]), ids[n % 4]) for n in range(12)]
    return found


def sound(device, cache, queries, new):
    arguments = case(device, CACHED, queries, new, capacity=CAPACITY, filler=FILLER, **CACHES[cache])
    # What lies around these is valid, so that a read past their ends goes on to do visible harm.
    for name in arguments.keys() & {"rotary_cos", "rotary_sin"}:
        arguments[name] = surrounded(arguments[name].repeat(POSITIONS, 1)[:POSITIONS], 0.5)[1]
    if "page_table" in arguments:
        table, pages = arguments["page_table"], len(arguments["k_cache"])
        spare = min(set(range(pages)) - set(table.flatten().tolist()))
        arguments["page_table"] = surrounded(table.where((table >= 0) & (table < pages), spare), spare)[1]
    return arguments


def each_fault(arguments, new, most=None):
    """The arguments with one fault after another, at most so many for each argument."""
    names = []
    for name, index, value in faults(arguments, new):
        names.append(name)
        if most is None or names.count(name) <= most:
            broken = copy.deepcopy(arguments)
            broken[name][index] = value
            print(f"{name}[{index}] = {value}")
            yield name, broken


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setenv("TORCH_ATTN_OPS_CHECK", "1")


def assert_refused(arguments, backend, name):
    before = copy.deepcopy(arguments)
    with pytest.raises(ValueError, match=name):
        kvcache(**arguments, backend=backend)
    assert_unchanged(arguments, before)


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("cache", CACHES)
def test_a_checked_fault_raises_before_anything_is_written(backend, device, cache):
    for name, broken in each_fault(sound(device, cache, SHORT, SHORT), SHORT):
        assert_refused(broken, backend, name)


def test_the_cpu_checks_without_being_asked(monkeypatch):
    monkeypatch.delenv("TORCH_ATTN_OPS_CHECK", raising=False)
    for name, broken in each_fault(sound("cpu", "paged", 1, None), 0):
        assert_refused(broken, "auto", name)


@pytest.mark.usefixtures("unchecked")
@interpreting_short
@pytest.mark.parametrize("cache", ["paged", uninterpreted("flat"), uninterpreted("plain")])
def test_an_unchecked_fault_gives_nan_and_harms_nothing_else(backend, device, cache, queries):
    most = None if device.type == "cuda" or (backend, queries) == ("torch", SHORT) else 2
    for _, broken in each_fault(sound(device, cache, queries, queries), queries, most):
        check(broken, backend, faulty=[1])


@pytest.mark.uninterpreted
@pytest.mark.usefixtures("unchecked")
@short_and_long
@pytest.mark.parametrize("num_splits", [0, 1])
def test_an_unchecked_fault_in_a_packed_batch(backend, device, num_splits, queries):
    counts = [LONG + SHORT - queries, queries, 1]
    for _, broken in each_fault(sound(device, "paged", counts, counts) | {"num_splits": num_splits}, queries, 2):
        check(broken, backend, faulty=[1])


@pytest.mark.uninterpreted
@pytest.mark.usefixtures("unchecked")
@short_and_long
def test_an_unchecked_fault_without_new_keys(backend, device, queries):
    for _, broken in each_fault(sound(device, "paged", queries, None), 0, 3):
        check(broken, backend, faulty=[1])


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(("queries", "new"), [(SHORT, 1), (1, SHORT), (0, SHORT), uninterpreted(LONG, 1)])
def test_queries_or_new_keys_alone_can_outrun_the_rotary(backend, device, queries, new):
    arguments = sound(device, "paged", [1, queries, 1], [1, new, 1])
    arguments["rotary_seqlens"][1] = POSITIONS - 1
    check(arguments, backend, faulty=[1])


@pytest.mark.usefixtures("unchecked")
@interpreting_short
@pytest.mark.parametrize("leftpad", [CAPACITY, uninterpreted(CACHED[1] + 2 * PAGE)], ids=["no key", "later keys"])
def test_a_bad_page_for_new_keys_is_a_fault_though_no_query_sees_them(backend, device, leftpad, queries):
    arguments = sound(device, "paged", queries, 3 * PAGE)
    arguments["cache_leftpad"][1] = leftpad
    arguments["page_table"][arguments["cache_batch_idx"][1], CACHED[1] // PAGE] = -1
    check(arguments, backend, faulty=[1])


@pytest.mark.usefixtures("unchecked")
def test_every_sequence_may_be_faulty(backend, device):
    arguments = sound(device, "plain", SHORT, SHORT)
    arguments["cache_seqlens"].fill_(CAPACITY)
    check(arguments, backend, faulty=[0, 1, 2])


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("name", ["cache_seqlens", "cache_batch_idx", "cache_leftpad", "rotary_seqlens", "page_table"])
def test_64_bit_numbers_do_not_wrap_into_range(backend, device, name):
    arguments = sound(device, "paged", SHORT, SHORT)
    arguments[name] = arguments[name].long()
    arguments[name][arguments["cache_batch_idx"][1] if name == "page_table" else 1] += 2**32
    check(arguments, backend, faulty=[1])


@interpreting_short
@pytest.mark.parametrize("mode", ["checked", "unchecked"])
def test_the_last_slot_and_the_last_position_are_no_fault(backend, device, request, mode, queries):
    request.getfixturevalue(mode)
    how = CACHES["paged"] | {"leftpad": [0, 96 + LONG + 4], "rotary_seqlens": [9, 9], "capacity": 96 + LONG + 4}
    check(case(device, [how["capacity"] - queries] * 2, queries, queries, **how), backend)


BAD_BOUNDS = [
    [0, 9, 4, 12],
    [-5, 2, 4, 12],
    [0, 2, 4, 9000],
    [LARGEST, SMALLEST, LARGEST, SMALLEST],
    [0, LARGEST, 3, 4],
]


def with_bad_bounds(device, name, queries):
    for bounds in BAD_BOUNDS:
        arguments = sound(device, "paged", [queries, 5, 4], [queries, 5, 4])
        arguments[name].copy_(torch.tensor(bounds))
        yield arguments


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k_new"])
def test_checked_bad_cu_seqlens_raise_before_anything_is_written(backend, device, name):
    for arguments in with_bad_bounds(device, name, SHORT):
        assert_refused(arguments, backend, name)


@pytest.mark.usefixtures("unchecked")
@interpreting_short
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k_new"])
def test_unchecked_bad_cu_seqlens_stay_inside_their_tensors(backend, device, name, queries):
    """What they give is unspecified. But new keys go only past their sequence's length, and none comes from a guard."""
    for arguments in with_bad_bounds(device, name, queries):
        for tokens in "qkv":
            arguments[tokens] = surrounded(arguments[tokens].nan_to_num(), torch.nan)[1]
        before = copy.deepcopy(arguments)
        kvcache_with_lse(**arguments, backend=backend)
        for cache in "k_cache", "v_cache":
            assert not arguments[cache].float().isnan().any()
            for row, cached in zip(before["cache_batch_idx"], CACHED, strict=True):
                free = torch.arange(cached, CAPACITY, device=device)
                slots = before["page_table"][row, free // PAGE], free % PAGE
                bits(before[cache])[slots] = bits(arguments[cache])[slots]
        assert_unchanged(arguments, before)
