"""The interfaces behind `private/compiler.py`."""

# ruff: noqa: PLW0108  (a lambda gives Dynamo a Python frame to trace)

import contextvars
import importlib

import torch

from torch_attn_ops.private import compiler

from .helpers import compiled, covers, in_a_thread, traced

aten = torch.ops.aten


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
