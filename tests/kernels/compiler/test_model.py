"""What a graph is refused for, and what its code depends on."""

import numpy as np
import pytest
import torch

import mixwell as mx
from mixwell_kernels import InputError, LimitError
from mixwell_kernels.compiler import NodeSpec, check_model
from mixwell_kernels.compiler.limits import MAX_DIM, MAX_NODES
from tests.densities import density_of

X = NodeSpec("parameter", shape=(3,), name="x")
INDEX = NodeSpec("data", shape=(2,), name="index")
CARRY = NodeSpec("carry", (0,), (0, 0), (3,))
SQUARE = NodeSpec("parameter", shape=(2000, 8), name="x")


def scanned(steps, last=None):
    """x, its carry, the sine of that, the scan, and its last carry."""
    body = [X, CARRY, NodeSpec("sin", (1,), shape=(3,)), NodeSpec("scan", (1, 2), (0, steps, 1, 0))]
    return [*body, last or NodeSpec("result", (3,), (0,), (3,))]


def indexed_by_step(sequence):
    entry = [NodeSpec("step", (1,), (0,)), NodeSpec("reshape", (2,), (1,), (1,))]
    loop = NodeSpec("scan", (4,), (0, sequence.shape[0], 0, 0))
    return [X, sequence, *entry, NodeSpec("gather", (0, 3), (0,), (1,)), loop]


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ([X, NodeSpec("exp", (2,), shape=(3,)), NodeSpec("exp", (1,), shape=(3,))], InputError, "no cycles"),
        ([X, NodeSpec("system", (0,), shape=(3,))], InputError, "no such operation"),
        ([X, NodeSpec("trigamma", (0,), shape=(3,))], InputError, "no such operation"),
        ([X, NodeSpec("add", (0,), shape=(3,))], InputError, "takes 2 inputs"),
        (
            [X, NodeSpec("exp", (0,), shape=(4,), source="m.py:7")],
            InputError,
            r"m.py:7.*declares shape \(4,\)",
        ),
        ([X, INDEX, NodeSpec("add", (0, 1), shape=(3,))], InputError, "does not fit inputs"),
        ([X, NodeSpec("sum", (0,), (1,))], InputError, "not increasing axes"),
        ([X, NodeSpec("slice", (0,), (0, 2, 5), (3,))], InputError, "outside an axis of size 3"),
        ([X, NodeSpec("reshape", (0,), (2, 2), (2, 2))], InputError, "cannot be reshaped"),
        (
            [X, INDEX, NodeSpec("gather", (0, 1), (0,), (2,))],
            InputError,
            "index 3 is out of range for size 3",
        ),
        ([X, NodeSpec("gather", (0, 0), (0,), (3,))], InputError, "index depends on a parameter"),
        ([X, NodeSpec("data", name="absent")], InputError, "was not sent"),
        ([X, X], InputError, "used twice"),
        ([NodeSpec("parameter", shape=(-1,), name="x")], InputError, "negative"),
        ([NodeSpec("constant")], InputError, "no parameters"),
        ([NodeSpec("parameter", shape=(MAX_DIM + 1,), name="x")], LimitError, "parameter elements"),
        ([X, NodeSpec("broadcast", (0,), (1 << 40, 3), (1 << 40, 3))], LimitError, "elements"),
        ([X, *[NodeSpec("exp", (0,), shape=(3,))] * MAX_NODES], LimitError, "20,001 nodes"),
        ([X, CARRY], InputError, "no `scan` node to end it"),
        (scanned(5, NodeSpec("exp", (2,), shape=(3,))), InputError, "inside a scan that has ended"),
        (scanned(5, NodeSpec("exp", (3,))), InputError, "only `result` can"),
        (scanned(5, NodeSpec("result", (3,), (1,), (3,))), InputError, "not a scan with a result 1"),
        (scanned(5, NodeSpec("result", (0,), (0,), (3,))), InputError, "not a scan with a result 0"),
        (scanned(5, NodeSpec("result", (3,), (0,), (4,))), InputError, "declares shape"),
        (scanned(5, CARRY), InputError, "scan 0 has ended"),
        (scanned(5)[:-1], InputError, "from inside a scan"),
        (scanned(-1), InputError, "none negative"),
        (scanned(1 << 40), LimitError, "elements"),
        (scanned(1 << 23), LimitError, "operations in turn"),
        ([X, CARRY, NodeSpec("carry", (1,), (0, 1), (3,))], InputError, "inside its own scan"),
        ([X, CARRY, NodeSpec("scan", (0, 1), (0, 5, 1, 0))], InputError, "must be its carries"),
        ([X, CARRY, INDEX, NodeSpec("scan", (1, 2), (0, 5, 1, 0))], InputError, "their next values"),
        (
            [X, NodeSpec("step", (0,), (0,)), NodeSpec("scan", (1,), (0, 4, 0, 0))],
            InputError,
            "another length",
        ),
        ([X, *(NodeSpec("carry", (0,), (n, 0), (3,)) for n in range(4))], LimitError, "nested 3 deep"),
        ([X, *(NodeSpec("carry", (0,), (0, n), (3,)) for n in range(65))], LimitError, "64 carries"),
        (indexed_by_step(INDEX), InputError, "node 4 .*index 3 is out of range for size 3"),
        (indexed_by_step(NodeSpec("exp", (0,), shape=(3,))), InputError, "index depends on a parameter"),
        ([X, NodeSpec("cholesky", (0,), shape=(3,))], InputError, r"\(\.\.\., n, n\)"),
        ([SQUARE, NodeSpec("triangular_solve", (0, 0), (1,), (2000, 8))], InputError, "does not fit"),
        (
            [
                X,
                NodeSpec("sum", (0,), (0,)),
                NodeSpec("broadcast", (1,), (3300, 3300), (3300, 3300)),
                NodeSpec("inverse", (2,), shape=(3300, 3300)),
            ],
            LimitError,
            "4,294,967,296 elements",
        ),
    ],
)
def test_a_malformed_or_oversized_graph_is_refused(nodes, error, message):
    with pytest.raises(error, match=message):
        check_model(nodes, {"index": torch.tensor([1, 3])}, [("t", len(nodes) - 1, "prior")], [("v", 0)])


def hierarchical(seed, rows=5000, groups=40, name="y"):
    random, graph = np.random.default_rng(seed), mx.Graph()
    graph.source = name
    levels = graph.parameter(name, mx.real(groups)) * graph.parameter("spread", mx.positive())
    logits = levels.take(random.integers(groups, size=rows)) + random.normal(size=rows)
    graph.term(
        name, logits * graph.data(name, random.random(rows) < 0.4) - logits.softplus() * random.random()
    )
    return density_of(graph)


@pytest.mark.parametrize(("team", "gpu"), [(1, False), (32, True)])
def test_code_depends_on_shapes_alone(team, gpu):
    assert hierarchical(0).code(team, gpu).text == hierarchical(1, name="*/ oops").code(team, gpu).text


def test_a_likelihood_and_its_gradient_are_one_pass_that_stores_nothing_per_row():
    code = hierarchical(0).code(32, True)
    assert (
        code.text.count("// rows") == 3
        and code.text.count("mw::softplus(") == code.text.count("mw::sigmoid(") == 2
        and code.scratch < 400
    )


def test_the_work_of_a_gather_does_not_depend_on_the_number_of_groups():
    few, many = (hierarchical(0, 100_000, groups).instructions(128) for groups in (8, 900))
    assert many < 1.05 * few
