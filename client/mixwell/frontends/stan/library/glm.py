"""The forms of distributions that take a design matrix."""

from mixwell.frontends.stan.library import arrays
from mixwell.frontends.stan.library.arrays import as_row, expanded, same_sizes
from mixwell.frontends.stan.library.categorical import ordinal, require_category
from mixwell.frontends.stan.library.signatures import Call, Family
from mixwell.frontends.stan.library.univariate import UNIVARIATES
from mixwell.modeling.tensors import Tensor

family = Family("Distributions")


def _by_row(call: Call, arguments: tuple[Tensor, ...], design: int, coefficients: int) -> list[Tensor]:
    """The arguments with a last axis of rows. The product replaces the design and the coefficients."""
    x, ranks = arguments[design], [each.rank for each in call.types]
    product = arrays.matrix_times_vector(x if ranks[design] == 2 else as_row(x), arguments[coefficients])
    others = {at: each for at, each in enumerate(arguments) if at not in (design, coefficients)}
    same_sizes(
        *[product.shape[-1]] * (ranks[design] == 2), *(x.shape[-1] for at, x in others.items() if ranks[at])
    )
    columns = {at: expanded(each, 1 - ranks[at]) for at, each in others.items()} | {design: product}
    return [columns[at] for at in sorted(columns)]


def _define(name: str, law: str, before: str, after: str = "") -> None:
    design = before.count(",") + 1

    def run(call: Call, *arguments: Tensor) -> Tensor:
        columns = _by_row(call, arguments, design, design + 2)
        predictor = columns[design] + columns[design + 1]
        return UNIVARIATES[law].density(call, *columns[:design], predictor, *columns[design + 2 :])

    signature = f"{before}, matrix|row_vector, real|vector, vector{after} -> real"
    family.define(name, signature, run, pointwise=True)


_define("normal_id_glm_lpdf", "normal", "real|vector", ", real|vector")
_define("bernoulli_logit_glm_lpmf", "bernoulli_logit", "ints")
_define("binomial_logit_glm_lpmf", "binomial_logit", "ints, ints")
_define("poisson_log_glm_lpmf", "poisson_log", "ints")
_define("neg_binomial_2_log_glm_lpmf", "neg_binomial_2_log", "ints", ", real|vector")


@family("ordered_logistic_glm_lpmf", "ints, matrix|row_vector, vector, vector -> real", pointwise=True)
def _ordered_logistic(call: Call, y: Tensor, x: Tensor, beta: Tensor, cuts: Tensor) -> Tensor:
    y, predictor = _by_row(call, (y, x, beta), 1, 2)
    return ordinal(call, y, predictor, cuts, probit=False)


@family("categorical_logit_glm_lpmf", "ints, matrix|row_vector, vector, matrix -> real", pointwise=True)
def _categorical_logit(call: Call, y: Tensor, x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    same_sizes(alpha.shape[-1], beta.shape[-1])
    require_category(call, y, alpha.shape[-1])
    if call.types[0].rank and call.types[1].rank == 2:
        same_sizes(y.shape[-1], x.shape[-2])
    logits = arrays.matmul(x if call.types[1].rank == 2 else as_row(x), beta) + as_row(alpha)
    chosen = arrays.pick(logits, expanded(y, 2 - call.types[0].rank) - 1)
    return arrays.entry(chosen, 0) - arrays.log_sum_exp(logits)


@family("bernoulli_logit_glm_rng", "matrix|row_vector, vector, vector -> int[]")
def _bernoulli_logit_draws(call: Call, *arguments: Tensor) -> Tensor:
    product, alpha = _by_row(call, arguments, 0, 2)
    return call.random.logistic(size=(*call.lanes, alpha.shape[-1])) < product + alpha
