"""Every operation has all of its rules, and those of each tensor operation agree with torch."""

import pytest
import torch

from mixwell_kernels.compiler import ELEMENTWISE, OPERATIONS, Graph, Interpreter, Model, Op, Term
from mixwell_kernels.compiler.graph.gradient import Propagating
from mixwell_kernels.compiler.graph.nodes import Operation
from mixwell_kernels.compiler.graph.op import LEAVES
from mixwell_kernels.compiler.graph.recurrence import AllSteps
from mixwell_kernels.compiler.lowering.elements import TensorOperation
from mixwell_kernels.density.target import Target
from tests.densities import assert_matches, by_autograd, compiled, random_points

INDEX, STEPS, ORDER = torch.tensor([4, 0, 0, 2, 1]), 3, 5
# For each operation: the node, and the same value by torch, from a positive definite matrix.
CASES = {
    Op.BROADCAST: (lambda a: a.broadcast(2, 5, 5), lambda a: a.expand(2, 5, 5)),
    Op.RESHAPE: (lambda a: a.reshape(25), lambda a: a.reshape(25)),
    Op.TRANSPOSE: (lambda a: a.transposed(), lambda a: a.T),
    Op.SLICE: (lambda a: a.slice(1, 1, 4), lambda a: a[:, 1:4]),
    Op.CONCAT: (lambda a: a.apply(Op.CONCAT, a * a, attributes=[1]), lambda a: torch.cat([a, a * a], 1)),
    Op.GATHER: (lambda a: a.apply(Op.GATHER, a.graph.add_data(INDEX), attributes=[1]), lambda a: a[:, INDEX]),
    Op.SCATTER: (
        lambda a: a.apply(Op.SCATTER, a.graph.add_data(INDEX), attributes=[0, 6]),
        lambda a: a.new_zeros(6, 5).index_add(0, INDEX, a),
    ),
    Op.SUM: (lambda a: a.sum(1), lambda a: a.sum(1)),
    Op.REDUCE_MAX: (lambda a: a.apply(Op.REDUCE_MAX, attributes=[0]), lambda a: a.amax(0)),
    Op.LOGSUMEXP: (lambda a: a.apply(Op.LOGSUMEXP, attributes=[1]), lambda a: a.logsumexp(1)),
    Op.CUMSUM: (lambda a: a.apply(Op.CUMSUM, attributes=[1, 1]), lambda a: a.flip(1).cumsum(1).flip(1)),
    Op.LINEAR_RECURRENCE: (
        lambda a: a.slice(0, 3, 4).apply(Op.LINEAR_RECURRENCE, a.slice(0, 0, 2), attributes=[0, 0]),
        lambda a: torch.stack([a[0], a[3] * a[0] + a[1]]),
    ),
    Op.MATMUL: (lambda a: a @ a, lambda a: a @ a),
    Op.CHOLESKY: (lambda a: a.apply(Op.CHOLESKY), lambda a: torch.linalg.cholesky(mirrored(a))),
    Op.TRIANGULAR_SOLVE: (
        lambda a: a.apply(Op.TRIANGULAR_SOLVE, a * a, attributes=[0]),
        lambda a: torch.linalg.solve_triangular(a, a * a, upper=True),
    ),
    Op.INVERSE: (lambda a: a.apply(Op.INVERSE), torch.linalg.inv),
    Op.LOG_ABS_DET: (lambda a: a.apply(Op.LOG_ABS_DET), lambda a: a.slogdet().logabsdet),
    Op.DET_SIGN: (lambda a: (-a).apply(Op.DET_SIGN), lambda a: (-a).slogdet().sign),
    Op.EIGENVALUES: (lambda a: a.apply(Op.EIGENVALUES), lambda a: torch.linalg.eigvalsh(mirrored(a))),
    Op.EIGENVECTORS: (
        lambda a: a.apply(Op.EIGENVECTORS),
        lambda a: signed(torch.linalg.eigh(mirrored(a))[1]),
    ),
    Op.ORTHOGONAL_FACTOR: (
        lambda a: a.slice(1, 0, 3).apply(Op.ORTHOGONAL_FACTOR),
        lambda a: torch.linalg.qr(a[:, :3]).Q,
    ),
    Op.MATRIX_EXP: (lambda a: a.apply(Op.MATRIX_EXP), torch.linalg.matrix_exp),
    Op.DISCRETE_LYAPUNOV: (
        lambda a: a.apply(Op.DISCRETE_LYAPUNOV, a * a),
        lambda a: torch.linalg.solve(torch.eye(25) - torch.kron(a, a), (a * a).flatten()).view(5, 5),
    ),
    Op.CHOLESKY_INVERSE: (lambda a: a.apply(Op.CHOLESKY_INVERSE), lambda a: mirrored(a).inverse()),
    Op.CHOLESKY_LOG_DET: (lambda a: a.apply(Op.CHOLESKY_LOG_DET), lambda a: mirrored(a).logdet() / 2),
    Op.CHOLESKY_SOLVE: (
        lambda a: a.apply(Op.CHOLESKY_SOLVE, a * a),
        lambda a: mirrored(a).inverse() @ (a * a),
    ),
    Op.MAHALANOBIS: (
        lambda a: a.apply(Op.MAHALANOBIS, a),
        lambda a: (a.T @ mirrored(a).inverse() @ a).diagonal()[None],
    ),
}
# Only lowering makes the first two. The others are the parts of a loop, which test_scans.py covers.
WITHOUT_A_CASE = {Op.STORED, Op.TRIANGULAR_INVERSE, Op.ARGUMENT, Op.RECURRENCE, Op.HISTORY}
WITHOUT_A_CASE |= {Op.UNIFORM, Op.PICK}  # they have no C++ form; see test_drawing.py
WITHOUT_A_CASE |= {Op.MATRIX_EXP_SLOPE}  # the gradient of MATRIX_EXP
WITHOUT_A_CASE |= {Op.ODE, Op.ODE_SLOPES}  # their attribute is a whole system; see test_odes.py


def signed(vectors):
    return vectors * (vectors.T @ (1 / (torch.arange(ORDER).double() + torch.pi))).sign()


def mirrored(a):
    return a.tril() + a.tril(-1).T


def has_own(op, rule):
    base = getattr(TensorOperation, rule)
    return getattr(type(OPERATIONS[op]), rule) is not base


def test_the_table_has_every_operation_and_each_has_a_case():
    assert set(OPERATIONS) == set(Op) and all(isinstance(each, Operation) for each in OPERATIONS.values())
    assert set(Op) - set(ELEMENTWISE) - LEAVES - WITHOUT_A_CASE == set(CASES)


@pytest.mark.parametrize("op", [Op.RECURRENCE, Op.HISTORY])
def test_a_loop_has_its_rules(op):
    assert isinstance(OPERATIONS[op], Propagating)
    assert all(has_own(op, rule) for rule in ("torch_form", "over_steps", "element"))


@pytest.mark.parametrize("op", ELEMENTWISE)
def test_an_elementwise_entry_is_defined_by_others_or_has_both_forms(op):
    entry = ELEMENTWISE[op]
    assert (entry.function and entry.cpp) or entry.definition


def matrices(*shape):
    return 0.3 * random_points(torch.Size(shape).numel(), ORDER * ORDER) + 3 * torch.eye(ORDER).flatten()


def test_shapes_gradients_and_lowering(real_device):
    """One program, with parameters of its own for each operation."""
    graph = Graph()
    parameters = {str(op): graph.parameter(ORDER, ORDER) for op in CASES}
    nodes = [build(parameters[op]) for op, (build, _) in CASES.items()]
    terms = [Term("term", node.apply(Op.SIN)) for node in nodes]
    points = matrices(2, len(CASES)).reshape(2, -1)

    def values(q):
        return [exact(a) for (_, exact), a in zip(CASES.values(), q.view(-1, ORDER, ORDER), strict=True)]

    assert [node.shape for node in nodes] == [value.shape for value in values(points[0])]
    wanted = by_autograd(lambda q: sum(value.sin().sum() for value in values(q)), points)
    assert_matches(compiled(Target(Model(graph, parameters, terms, parameters)), points, real_device), wanted)


@pytest.mark.parametrize("op", CASES)
def test_the_scan_rule_and_the_torch_form(op):
    graph, (build, exact), sequence = Graph(), CASES[op], matrices(STEPS).view(STEPS, ORDER, ORDER)
    entry = graph.argument(ORDER, ORDER)
    stacked = AllSteps(STEPS, {entry: graph.parameter(*sequence.shape)}).all(build(entry))
    (found,) = Interpreter(torch.device("cpu")).evaluate([stacked], sequence.view(1, -1))
    torch.testing.assert_close(found[0], torch.stack([exact(a) for a in sequence]))
