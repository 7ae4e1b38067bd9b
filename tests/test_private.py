"""What we assume of each private interface. After an upgrade, a failure here names the one that changed."""

# ruff: noqa: PLW0108  (a lambda gives Dynamo a Python frame to trace)

import contextlib
import contextvars
import enum
import functools
import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from torch_attn_ops.private import autograd, compiler, diffusers, dispatcher, handles, modes, python, sizes, tensors

aten = torch.ops.aten
RESTS_ON = {}  # for each name that `private/` offers, the interfaces behind it


def covers(*names, on):
    RESTS_ON.update(dict.fromkeys(names, on))

    def decorate(test):
        @functools.wraps(test)
        def blaming(**fixtures):
            try:
                test(**fixtures)
            except (Exception, pytest.fail.Exception) as error:
                where = f"with torch {torch.__version__} and Python {sys.version.split()[0]}"
                raise AssertionError(f"{', '.join(names)} no longer works {where}. It rests on: {on}") from error

        return blaming

    return decorate


@pytest.fixture
def define(request):
    """Makes an op from one tensor to another, with a kernel for each of the keys that are given."""
    library = torch.library.Library("private_tests", "FRAGMENT")

    def op_with(with_keyset=False, **kernels):
        name = request.node.name
        library.define(f"{name}(Tensor x) -> Tensor")
        for key, kernel in kernels.items():
            library.impl(name, kernel, key, with_keyset=with_keyset)
        return getattr(torch.ops.private_tests, name).default

    yield op_with
    library._destroy()


@pytest.fixture
def lowering():
    return importlib.import_module("torch_attn_ops.private.lowering")


@pytest.fixture
def two_ranks(monkeypatch):
    """This process as the first of two, with a back end that sends nothing."""
    if not dist.is_available():
        pytest.skip("needs torch.distributed")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which a new group replaces
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    dist.destroy_process_group()


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def compiled(function, **how):
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "eager", "fullgraph": True, **how})


def traced(function, *inputs):
    """The graph of a function, with symbolic sizes."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="symbolic")(*inputs)


def functionalized(function, *inputs):
    """Its result, from a trace like the compiler's: on functional tensors, with symbolic sizes."""
    from functorch.compile import aot_function, nop

    return aot_function(function, nop, dynamic=True)(*inputs)


@covers("autograd.below_autograd", on="torch._C._AutoDispatchBelowAutograd")
def test_below_autograd_records_nothing_and_leaves_grad_mode_on():
    x = torch.ones(2, requires_grad=True)
    with autograd.below_autograd():
        assert torch.is_grad_enabled()
        assert not x.sin().requires_grad
    assert x.sin().requires_grad


@covers("autograd.any_requires_grad", on="torch._C._any_requires_grad")
def test_any_requires_grad_looks_into_lists_and_keywords():
    plain, needy = torch.ones(2), torch.ones(2, requires_grad=True)
    assert not autograd.any_requires_grad(plain, None, 1.5, "word", [plain], [1, 2], mask=plain)
    assert autograd.any_requires_grad(plain, None, needy)
    assert autograd.any_requires_grad([plain, needy])
    assert autograd.any_requires_grad(plain, mask=needy)


@covers("autograd.in_forward_ad", on="torch.autograd.forward_ad._current_level")
def test_forward_mode_is_noticed():
    seen = [autograd.in_forward_ad()]
    with forward_ad.dual_level():
        seen.append(autograd.in_forward_ad())
    torch.func.jvp(lambda x: seen.append(autograd.in_forward_ad()) or x, (torch.ones(1),), (torch.ones(1),))
    assert [*seen, autograd.in_forward_ad()] == [False, True, True, False]


@covers(
    "autograd.Formula",
    "autograd.recording",
    on="torch.autograd.function._SingleLevelFunction, Function._compiled_autograd_key, "
    "torch._C._are_functorch_transforms_active, enable_single_level_autograd_function, _set_fwd_grad_enabled",
)
def test_a_formula_serves_autograd_and_each_level_of_torch_func(define):
    class Exp(autograd.Formula):
        @staticmethod
        def forward(ctx, x):
            with autograd.recording():
                result = op(x)
            ctx.save_for_backward(result)
            return result

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]  # twice the true one, to tell it from torch's own

        @staticmethod
        def jvp(ctx, tangent):
            return 3 * tangent

    op = define(CPU=torch.exp, Autograd=Exp.apply)
    x = torch.zeros((), requires_grad=True)
    assert torch.autograd.grad(op(x), x)[0] == 2
    assert torch.func.grad(torch.func.grad(op))(x) == 4
    assert torch.func.jvp(torch.func.grad(op), (x,), (torch.ones(()),))[1] == 6
    result = op(x)
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        result.backward()
    assert x.grad == 2


@covers("dispatcher.is_plain", "dispatcher.is_at_autograd", on="the keys that a kernel gets, DispatchKeySet.raw_repr")
def test_keys_tell_a_plain_call_from_every_other(define, device):
    seen = []

    def kernel(keys, x):
        seen.append((dispatcher.is_plain(keys), dispatcher.is_at_autograd(keys)))
        return x.clone()

    op, x = define(CompositeImplicitAutograd=kernel, with_keyset=True), torch.ones(2, device=device)
    op(x)
    with torch.no_grad():
        op(x)
    with torch.inference_mode():
        op(x)
    assert seen == [(True, True), (True, True), (True, False)]
    seen.clear()
    traced(op, x)
    functionalized(op, x)
    torch.func.grad(lambda x: op(x).sum())(x)
    assert set(seen) == {(False, False)}


@covers("dispatcher.without_key", on="torch._C._ExcludeDispatchKeyGuard")
def test_a_key_is_skipped_only_inside_the_context():
    x, skipping = torch.ones(2, 2), dispatcher.without_key("AutocastCPU")
    with torch.autocast("cpu", torch.bfloat16):
        context = skipping()
        assert (x @ x).dtype == torch.bfloat16
        with context:
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


@covers("dispatcher.check_types", on="torch._C._check_schema_allow_fake_script_object")
def test_arguments_are_checked_against_a_schema():
    dispatcher.check_types(aten.add.Tensor, torch.ones(2), torch.ones(3), alpha=2)  # running this would raise
    with pytest.raises(RuntimeError, match="argument 'alpha' but instead found type 'str'"):
        dispatcher.check_types(aten.add.Tensor, torch.ones(2), torch.ones(2), alpha="two")


@covers("dispatcher.argument_names", "dispatcher.written_arguments", on="OpOverload._schema")
def test_a_schema_names_the_arguments_and_those_that_are_written():
    assert dispatcher.argument_names(aten.add_.Tensor) == ["self", "other", "alpha"]
    assert dispatcher.written_arguments(aten.add_.Tensor) == ["self"]
    assert dispatcher.written_arguments(aten.view.default) == []


@covers("dispatcher.OP_TYPES", on="torch._ops.OpOverload and OpOverloadPacket")
def test_ops_are_told_from_functions():
    found = [isinstance(x, dispatcher.OP_TYPES) for x in (torch.ops.attn.sage, torch.ops.attn.sage.default, torch.add)]
    assert found == [True, True, False]


@covers(
    "compiler.hide_from_dynamo",
    on="torch._C._dynamo.eval_frame's set_code_exec_strategy, _FrameExecStrategy and _FrameAction",
)
def test_dynamo_stays_out_of_a_hidden_kernel_and_what_it_calls(define):
    def helper(x):
        return x.sin()

    def kernel(x):
        return helper(x).cos()

    def count():
        graphs, left_to_python = [], torch.compiler.disable(lambda x: op(x), recursive=False)
        run = compiled(lambda x: left_to_python(x), backend=lambda x, _: graphs.append(x) or x, fullgraph=False)
        run(torch.ones(2))
        return len(graphs)

    op = define(CPU=kernel)
    assert count() == 1
    torch.compiler.reset()
    compiler.hide_from_dynamo(kernel)
    assert count() == 0


@covers("compiler.run_while_tracing", on="the attribute _dynamo_marked_constant")
def test_dynamo_calls_a_marked_function_without_tracing_it():
    answer = compiler.run_while_tracing(lambda: torch.compiler.is_dynamo_compiling())
    assert compiled(lambda x: (x + torch.compiler.is_dynamo_compiling(), x + answer()))(torch.zeros(())) == (1, 0)


@covers("compiler.PARTITIONERS", "compiler.count_as_costly", on="torch._functorch.partitioners.get_default_op_list")
def test_the_partitioner_takes_a_listed_op_for_costly(monkeypatch):
    from functorch.compile import aot_function, min_cut_rematerialization_partition, nop

    def redoes_sin():
        graphs = []
        with torch._functorch.config.patch(aggressive_recomputation=True):
            run = aot_function(
                lambda x: x.sin().exp() * x,
                nop,
                lambda graph, _: graphs.append(graph) or nop(graph, _),
                min_cut_rematerialization_partition,
            )
            run(torch.ones(8, requires_grad=True)).sum().backward()
        return any(node.target is aten.sin.default for node in graphs[0].graph.nodes)

    partitioners = importlib.import_module(compiler.PARTITIONERS)
    monkeypatch.setattr(partitioners, "get_default_op_list", partitioners.get_default_op_list)
    assert redoes_sin()
    compiler.count_as_costly([aten.sin.default], partitioners)
    assert not redoes_sin()


@covers("compiler.tag_compile_caches", on="torch.compiler.config._config, and its entries' env_value_default")
def test_a_tag_reaches_inductors_key_once_and_in_new_threads_too(monkeypatch):
    from torch._inductor.codecache import FxGraphHashDetails

    def hashed():
        return FxGraphHashDetails(None, [], {}, []).cache_key_tag

    entry, before = torch.compiler.config._config["cache_key_tag"], hashed()
    monkeypatch.setattr(entry, "env_value_default", entry.env_value_default)
    monkeypatch.setattr(entry, "user_override", entry.user_override)

    def tag():
        for text in "rank-10", "rank-1", "rank-10":
            compiler.tag_compile_caches(text)
        assert hashed() == in_a_thread(hashed) == f"{before}+rank-10+rank-1"

    contextvars.copy_context().run(tag)  # newer releases of torch keep an assignment in the context


@covers(
    "compiler.keep_offsets_in_inductor",
    on="torch._inductor.lowering's register_lowering and lowerings, virtualized.V.graph.current_node, SymInt.node",
)
def test_inductor_lowers_a_views_symbolic_offset():
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    graph = traced(lambda x: (aten.sym_storage_offset(x[1]),), torch.ones(3, 5))
    x = next(iter(graph.graph.nodes)).meta["val"]
    assert graph.graph.find_nodes(op="call_function", target=aten.sym_storage_offset.default)
    compiler.keep_offsets_in_inductor()
    inductor = GraphLowering(graph, [x], shape_env=x.fake_mode.shape_env)
    with V.set_fake_mode(x.fake_mode), V.set_graph_handler(inductor):
        inductor.run(x)
    assert [output.expr for output in inductor.graph_outputs] == [x.shape[1].node.expr]


@covers("sizes.hint", on="SymInt.node.hint")
def test_a_hint_is_the_examples_value_and_adds_no_guard():
    def look(x):
        found = [sizes.hint(size) for size in (x.shape[0] * 2, x.shape[0] > 9, x.nonzero().shape[0])]
        assert found == [10, False, None]
        assert not x.shape[0].node.shape_env.guards
        return x

    traced(look, torch.ones(5))


@covers("sizes.assume", on="torch._check")
def test_an_assumption_settles_a_branch_and_is_checked_when_the_program_runs():
    class First(torch.nn.Module):
        def forward(self, x):
            found = x.nonzero()
            sizes.assume(found.shape[0] > 0, lambda: "none found")
            return found[0] if found.shape[0] > 0 else x

    run = torch.export.export(First(), (torch.ones(3),)).module()
    assert run(torch.tensor([0.0, 0, 1])) == 2
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        run(torch.zeros(3))


@covers("sizes.assert_when_run", on="aten._assert_scalar, SymBool.node.shape_env.suppress_guards")
def test_a_condition_becomes_an_assertion_and_not_a_guard():
    def check(x):
        sizes.assert_when_run(x.shape[0] < 9, "too long")
        assert not x.shape[0].node.shape_env.guards
        return x

    graph = traced(check, torch.ones(5))
    graph(torch.ones(8))
    with pytest.raises(RuntimeError, match="too long"):
        graph(torch.ones(9))


@covers("sizes.export_as_general", on="SymBool.node.shape_env's axioms and get_implications")
def test_export_takes_a_general_size_for_more_than_1_and_runs_it_at_1():
    class Tiles(torch.nn.Module):
        def forward(self, x):
            count = (x.shape[0] + 3) // 4
            sizes.export_as_general(count)
            return x.new_ones(2, count, 3).transpose(0, 1).contiguous()

    program = torch.export.export(Tiles(), (torch.ones(9),), dynamic_shapes=[{0: torch.export.Dim("n", max=64)}])
    assert program.module()(torch.ones(3)).shape == (1, 2, 3)


@covers(
    "sizes.trace_long_products",
    on="torch.fx.experimental.proxy_tensor._build_proxy_for_sym_expr, and its tracer's sympy_expr_tracker",
)
def test_the_tracer_rebuilds_a_product_of_three_sizes():
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    def volume(x):
        with disable_proxy_modes_tracing():
            count = x.shape[1] * x.shape[2] * x.shape[0] * 7
        return x.new_zeros(count)

    sizes.trace_long_products()
    assert traced(volume, torch.ones(2, 3, 4))(torch.ones(3, 4, 5)).shape == (420,)


@covers("tensors.storage_of", on="UntypedStorage._cdata")
def test_views_share_a_storage_in_a_trace_too():
    def compare(x, y):
        assert tensors.storage_of(x) == tensors.storage_of(x[1:].T) != tensors.storage_of(y)
        return x + y

    for run in (lambda function, *inputs: function(*inputs)), traced, functionalized:
        run(compare, torch.ones(3, 3), torch.ones(3, 3))


@covers("tensors.functional_base", on="FunctionalTensor's _base and _inference_mode_base")
def test_a_view_made_in_the_graph_has_a_base_under_inference_mode_too():
    def look(x):
        assert tensors.functional_base(x) is None
        assert tensors.functional_base(x[1:][:, 1]) is x
        return x + 1

    for context in contextlib.nullcontext(), torch.inference_mode():
        with context:
            functionalized(look, torch.ones(4, 3))
    assert tensors.functional_base(torch.ones(3)[1:]) is None


@covers(
    "tensors.hides_its_base",
    on="torch._C._functionalization.get_view_meta_sequence, the names of its steps' classes, FunctionalTensor.elem",
)
def test_only_a_new_dtype_or_a_detached_view_hides_its_base():
    def look(x):
        assert not any(map(tensors.hides_its_base, (x, x[1:], x.detach(), x.detach()[1:])))
        assert all(map(tensors.hides_its_base, (x.view(torch.int32), x.view(torch.int32)[1:], x[1:].detach())))
        return x + 1

    functionalized(look, torch.ones(4, 3))


@covers("tensors.jagged_like", on="NestedTensor's _maybe_min_seqlen and _maybe_max_seqlen")
def test_a_jagged_tensor_keeps_the_others_sequences_and_padding():
    nested = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged)
    like = tensors.jagged_like(nested, torch.ones(5, 6))
    assert like.shape[1] == nested.shape[1]
    assert like.to_padded_tensor(0).shape == (2, 3, 6)


@covers("handles.current_stream", on="torch._C._cuda_getCurrentRawStream")
def test_the_raw_stream_is_the_current_one(device):
    if not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of torch")
    assert callable(torch._C._cuda_getCurrentRawStream)
    if device.type == "cuda":
        with torch.cuda.stream(side := torch.cuda.Stream(device)):
            assert handles.current_stream(device) == side.cuda_stream
        assert handles.current_stream(device) == torch.cuda.current_stream(device).cuda_stream


@covers("handles.group_named", on="torch.distributed.distributed_c10d._resolve_process_group")
def test_a_group_is_found_by_its_name(two_ranks):
    for group in dist.group.WORLD, dist.new_group([0]):
        assert handles.group_named(group.group_name) is group


class Swap(TorchFunctionMode):
    """Makes every sin a cos."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if torch.compiler.is_dynamo_compiling():
            func, args = modes.traceable_under(self, func, args)
        return (torch.cos if func is torch.sin else func)(*args, **(kwargs or {}))


@covers("modes.function_modes", on="torch._C._len_torch_function_stack and _get_function_stack_at")
def test_a_threads_modes_are_listed_outermost_first():
    with Swap() as outer, Swap() as inner:
        assert modes.function_modes() == [outer, inner]
        assert in_a_thread(modes.function_modes) == []
    assert modes.function_modes() == []


@covers("modes.without_torch_function_check", on="multi_head_attention_forward's use of the global has_torch_function")
def test_a_mode_sees_inside_the_twin_of_a_function():
    seen = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    twin = modes.without_torch_function_check(functional.multi_head_attention_forward)
    x, inward, outward = torch.ones(3, 1, 4), torch.ones(12, 4), torch.ones(4, 4)
    with Watch():
        twin(x, x, x, 4, 2, inward, None, None, None, False, 0.0, outward, None, need_weights=False)
    assert functional.scaled_dot_product_attention in seen


@pytest.mark.parametrize("reentrant", [False, True])
@covers("modes.wrap_recomputation", on="torch.utils.checkpoint._CheckpointFrame, CheckpointFunction's ctx.run_function")
def test_only_a_checkpoints_second_run_is_wrapped(monkeypatch, reentrant):
    frame, events = torch.utils.checkpoint._CheckpointFrame, []
    monkeypatch.setattr(frame, "__init__", frame.__init__)
    monkeypatch.setattr(CheckpointFunction, "forward", vars(CheckpointFunction)["forward"])

    def wrap(function):
        events.append("wrap")
        return lambda *args: events.append("wrapper") or function(*args)

    modes.wrap_recomputation(wrap)
    x = torch.ones((), requires_grad=True)
    out = checkpoint(lambda x: events.append("run") or x.sin(), x, use_reentrant=reentrant)
    assert sorted(events) == ["run", "wrap"]
    out.backward()
    assert events[2:] == ["wrapper", "run"]


@covers(
    "modes.run_under",
    on="torch._C._push_on_torch_function_stack and _pop_torch_function_stack, "
    "torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer",
)
def test_a_mode_is_entered_and_left_inside_a_compiled_checkpoint():
    mode, x = Swap(), torch.zeros((), requires_grad=True)

    def both(x):
        return modes.run_under(mode, lambda x: torch.sin(x), x), torch.sin(x)

    assert both(x) == compiled(lambda x: checkpoint(both, x, use_reentrant=False))(x) == (1, 0)


@covers("modes.traceable_under", on="torch._ops.HigherOrderOperator, its subclasses' names and their arguments' order")
def test_a_traced_mode_reaches_the_bodies_of_higher_order_ops():
    mode, region = Swap(), torch.compiler.nested_compile_region(lambda x: torch.sin(x))

    def bodies(x):
        return (
            checkpoint(lambda x: torch.sin(x), x, use_reentrant=False),
            torch.cond(x.sum() < 1, lambda x: torch.sin(x), lambda x: x + 5, (x,)),
            torch.cond(x.sum() > 1, lambda x: x + 5, lambda x: torch.sin(x), (x,)),
            torch.while_loop(lambda x: x.sum() < 0.25, lambda x: (x + torch.sin(x) / 2 + 0.5,), (x,))[0],
            region(x),
            torch.sin(x.unflatten(0, (1, 1))),
        )

    found = compiled(lambda x: modes.run_under(mode, bodies, x))(torch.zeros(1))
    assert [x.item() for x in found] == [1] * 6


@covers("lowering.DispatchMode", on="torch.utils._python_dispatch.TorchDispatchMode, supports_higher_order_operators")
def test_a_dispatch_mode_sees_ops_and_higher_order_ops(lowering):
    seen = []

    class Watch(lowering.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    x, choice = torch.zeros(2), torch.tensor(True)
    with Watch():
        x.exp()
        torch.ops.higher_order.cond(choice, torch.sin, torch.cos, (x,))
    assert seen == [aten.exp.default, torch.ops.higher_order.cond]


@covers("lowering.is_composite", "lowering.run_composite", on="OpOverload's has_kernel_for_dispatch_key and _op_dk")
def test_a_composite_runs_though_python_has_a_stand_in_for_it(lowering, define):
    op = define(CompositeImplicitAutograd=lambda x: x + 1)
    assert lowering.is_composite(op)
    assert not lowering.is_composite(torch.ops.attn._forward.default)
    op.py_impl(torch.DispatchKey.CompositeImplicitAutograd)(lambda x: NotImplemented)
    assert lowering.run_composite(op, torch.zeros(())) == 1


@covers(
    "lowering.traced_tensors",
    "lowering.present_value",
    "lowering.overwrite",
    on="FunctionalTensor's from_functional, replace_, commit_update and sync",
)
def test_overwriting_a_view_gives_its_buffer_a_new_value(lowering):
    def write(x):
        buffer = x + 1
        view, before = buffer[1], lowering.present_value(buffer)
        assert list(map(id, lowering.traced_tensors(([x, 3], {"view": view}, None, before)))) == [id(x), id(view)]
        assert lowering.present_value(buffer) is before
        lowering.overwrite(view, x[0] + 5)
        assert lowering.present_value(buffer) is not before
        return buffer

    assert functionalized(write, torch.zeros(2, 3)).tolist() == [[1] * 3, [5] * 3]


@covers("lowering.guards_on", "lowering.without_guards", on="FakeTensor.fake_mode.shape_env's guards, suppress_guards")
def test_a_branch_adds_a_guard_unless_they_are_suppressed(lowering):
    added = []

    def branch(x):
        before = len(lowering.guards_on(x))
        with lowering.without_guards(x):
            assert x.shape[0] < 70
        assert x.shape[0] < 90
        added.extend(lowering.guards_on(x)[before:])
        return x + 1

    functionalized(branch, torch.zeros(5))
    assert [str(guard).partition(" ")[2] for guard in added] == ["< 90"]


@covers("lowering.launch_on_copies", on="triton_kernel_wrap's triton_kernel_wrapper_functional and kernel_side_table")
def test_a_launch_returns_what_it_writes_and_leaves_the_arguments(lowering, device):
    kernels = pytest.importorskip("tests.private_kernel")
    source, target = torch.arange(4.0, device=device), torch.full((4,), 9.0, device=device)
    results = lowering.launch_on_copies(kernels.copy, 3, {"source": source, "target": target}, ["target"])
    assert {name: x.tolist() for name, x in results.items()} == {"target": [0, 1, 2, 9]}
    assert target.tolist() == [9] * 4


@covers("python.variable_reader", on="os.environ's _data and encodekey")
def test_a_reader_follows_its_variable(monkeypatch):
    name = "TORCH_ATTN_OPS_UNUSED"
    assert isinstance(os.environ._data, dict)  # or readers would only be slower, and nothing would fail
    read = python.variable_reader(name)
    assert read() is None
    monkeypatch.setenv(name, "set")
    assert read() == "set"
    monkeypatch.delenv(name)
    assert read() is None


def test_a_reader_can_be_made_after_a_program_has_replaced_the_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # a dict
    read = python.variable_reader("TORCH_ATTN_OPS_UNUSED")
    os.environ["TORCH_ATTN_OPS_UNUSED"] = "set"
    assert read() == "set"


@covers("python.add_member", on="Enum's _member_map_, _value2member_map_ and _member_names_; _name_ and _value_")
def test_an_enum_takes_a_new_member():
    names = enum.Enum("Names", {"OLD": "old"}, type=str)
    python.add_member(names, "NEW", "new")
    assert names("new") is names.NEW is names["NEW"] is list(names)[1]
    assert (names.NEW.name, names.NEW.value, names.NEW) == ("NEW", "new", "new")


@covers("diffusers.register_backend", on="diffusers' _AttentionBackendRegistry, and its _supported_arg_names")
def test_a_back_end_of_diffusers_gets_keywords_that_it_does_not_list():
    dispatch = pytest.importorskip("diffusers.models.attention_dispatch")
    python.add_member(dispatch.AttentionBackendName, "KEYWORDS", "keywords")
    name, x = dispatch.AttentionBackendName("keywords"), torch.ones(1, 2, 1, 4)
    diffusers.register_backend(dispatch, name, lambda **given: given, ["query"])
    given = dispatch.dispatch_attention_fn(x, x, x, attention_kwargs={"novel": 1}, backend=name, parallel_config="ours")
    assert (given["novel"], given["_parallel_config"]) == (1, "ours")


@covers("diffusers.ranks_of", on="diffusers' ContextParallelConfig._flattened_mesh")
def test_diffusers_names_the_ranks_that_share_a_sequence(two_ranks):
    config = pytest.importorskip("diffusers").ContextParallelConfig(ulysses_degree=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", config.mesh_shape, mesh_dim_names=config.mesh_dim_names)
    config.setup(0, 2, torch.device("cpu"), mesh)
    assert dist.get_process_group_ranks(diffusers.ranks_of(config)) == [0, 1]
