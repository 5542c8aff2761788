"""What is wrong, unsupported or too large is refused with its place, and nothing else ever escapes."""

import json
import re

import numpy as np
import pytest

import mixwell as mx
from mixwell.frontends.stan import limits
from tests.client.frontends.stan import cases

ONE = "parameters { real a; } "


def model(body, before=""):
    return f"{before} parameters {{ real a; vector[3] v; }} model {{ {body} }}"


def prepared(body):
    return f"transformed data {{ {body} }} {ONE}"


def test_an_error_has_the_file_the_line_the_column_and_the_line_itself(tmp_path):
    (path := tmp_path / "slip.stan").write_text(
        "parameters {\n  real sigma; // é\n}\nmodel {\n  /* x */ sigm ~ normal(0, 1);\n}\n"
    )
    with pytest.raises(mx.ModelError) as caught:
        mx.from_stan(path)
    assert str(caught.value).splitlines() == [
        "slip.stan:5:11: sigm is not declared here; did you mean sigma?",
        "      /* x */ sigm ~ normal(0, 1);",
        "              ^",
    ]


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("data { int N; real y[N]; }", r"removed in Stan 2.33.*`array\[N\] real y;`"),
        ("functions { real f(real[] x) { return 1; } }", r"array\[\] real"),
        (model("a <- 1;"), "<- was removed"),
        (model("# old\n"), "start this one with //"),
        (model("target += normal_log(a, 0, 1);"), "use normal_lpdf"),
        (model("a ~ normal(0, 1)"), "expected ';'"),
        (ONE + "model { /* a", "never ends"),
        (ONE + "model {", "ends too soon"),
        (ONE + "data { }", "the blocks, in order"),
        ("parameters { complex z; }", "complex numbers"),
        ("parameters { array[2] tuple(real, real) z; }", "arrays of tuples"),
        ("parameters { int k; }", "cannot be an integer"),
        ("data { int N; } model { }".replace("int N;", ""), "no parameters"),
        (model("a ~ gaussian_dlm_obs(1, 0.1, 0.5, 1);"), "distribution gaussian_dlm_obs"),
        (model("target += integrate_1d(f, 0, 1);"), "does not have Stan's integrate_1d"),
        (model("target += von_mises_lcdf(1 | a, 1);"), "does not have Stan's von_mises_lcdf"),
        (model("target += poisson_lpdf(1 | a);"), "is neither defined.*did you mean poisson_lpmf"),
        (model("a ~ normal_lpdf(0, 1);"), r"did you mean normal\?"),
        (model("1.5 ~ poisson(a);"), r"cannot take \(real, real\); it takes \(ints, reals\)"),
        (model("a ~ normal(0, 1)\n v[1] ~ normal(0, 1);"), "'v' cannot stand here; expected ';'"),
        (model("target = a;"), r"write target \+="),
        (model("target += a ** 2;"), r"write a power with \^"),
        (model("real b <- a;"), "<- was removed"),
        ("parameters { vector[3]<lower=0> s; }", "a constraint follows the type's name"),
        ("parameters { matrix[3] s; }", r"write one like matrix\[N, K\]"),
        ("data { real<lower=0> y[3]; }", r"`array\[3\] real<lower=0> y;`"),
        (ONE + "transformed parameters { int k = 1; }", "declare it in transformed data"),
        (
            model("2 ~ categorical(inv_logit(v));"),
            "the sum of the probabilities must be 1, but it is 1.[0-9]",
        ),
        (model("exp(v) ~ dirichlet([1, 1, 1]);"), "the sum of the probabilities must be 1"),
        (model("v[:2] ~ multi_normal([0, 0], [[9, a], [0, 9]]);"), "must be symmetric"),
        (model("target += eigenvalues_sym([[9, a], [0, 9]]);"), "must be symmetric"),
        (model("v[:2] ~ multi_normal_cholesky([0, 0], [[9, a], [a, 9]]);"), "must be lower triangular"),
        (model("[[9, a], [a, 9]] ~ lkj_corr(2);"), "diagonal must be 1"),
        (prepared("real x = target();"), "only in the model block"),
        (model("target += bessel_first_kind(1, a);"), "bessel_first_kind of a parameter"),
        (model("int k = 1.5;"), "must be int"),
        (model("target += v * v;"), r"cannot take \(vector, vector\).*use \.\*"),
        (model("target += v[1.0];"), "an index has the type real"),
        (model("a = 1;"), "belongs to the parameters block"),
        (model("for (i in 1:3) i = 2;"), "loop's variable"),
        (model("real a;"), "already declared"),
        (model("real<lower=0> b;"), "cannot have that constraint"),
        (model("a ~ normal(normal_rng(0, 1), 1);"), "only in transformed data or generated"),
        (model("int n = 3; for (i in 1:n) n -= 1;"), "end changes while it runs"),
        (model("real b = a; while (b < 3) b += 1;"), "while loop depends on a parameter"),
        (model("vector[a > 0] w;"), "size must not depend on a parameter"),
        (model("", "functions { real f(real x) { if (x) return 1; } }"), "may end without a value"),
        (model("", "functions { real f(real x); }"), "declared and not defined"),
        (model("target += v[0];"), "index of v must be between 1 and 3, but it is 0"),
        (model("for (i in 1:3) target += v[i + 1];"), r"but it is 4 \(where i = 3\)"),
        (
            model("vector[99] w; w[1] = a; for (t in 2:100) w[t] = sin(w[t - 1]);"),
            r"it is 100 \(where t = 100\)",
        ),
        (model("int k; target += v[k];"), "never assigned"),
        (model("v ~ normal([1, 2], 1);"), r"sizes \[3\] and \[2\] must match"),
        (model("v ~ normal([1], 1);"), r"sizes \[3\] and \[1\] must match"),
        (model("a ~ normal(0, -1);"), "in normal_lpdf, the scale must be positive and finite, but it is -1"),
        (model("{1, 2} ~ bernoulli_logit(a);"), r"must be 0 or 1, but its element \[2\] is 2"),
        (prepared("int k = 1 / 0;"), "divided by zero"),
        (prepared('int k = 2; if (k > 1) reject("k is ", k);'), "rejects this: k is 2"),
        (prepared("real<lower=0> x = -1;"), "x must be at least 0, but x is -1"),
    ],
)
def test_a_mistake_is_named(program, message):
    with pytest.raises(mx.ModelError, match=rf"(?s)^program:\d+:\d+: .*{message}"):
        mx.from_stan(program, {})


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (ONE + " " * limits.MAX_SOURCE_BYTES, "characters"),
        (model(f"target += {'-' * 5000}a;"), "nested"),
        (model("{" * 5000 + "}" * 5000), "nested"),
        (model("target += f(a);", "functions { real f(real x) { return f(x); } }"), "calls are nested"),
        (prepared("vector[2000000000] x;"), "elements"),
        (prepared("real x = sum(rep_vector(1, 100000) * rep_row_vector(1, 100000));"), "elements"),
        (prepared("real x = 0; for (i in 1:2000000000) x = sin(x);"), "statements"),
        (prepared("while (1) {}"), "statements"),
        (prepared("vector[1000] x = ones_vector(1000); while (1) x = -x;"), "computes more"),
    ],
    ids=range(9),
)
def test_past_a_limit_it_is_refused(program, message, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STATEMENTS", 5000)
    monkeypatch.setattr(limits, "MAX_WORK", 100_000)
    with pytest.raises(mx.LimitError, match=message) as caught:
        mx.from_stan(program, {})
    assert isinstance(caught.value, mx.ModelError)


def test_a_rule_that_is_broken_at_only_some_values_is_a_warning():
    def warnings(probabilities):
        return mx.from_stan(model(f"2 ~ categorical({probabilities});"))._translation.graph._message.warnings

    assert not warnings("softmax(v)")
    (warning,) = warnings("a > 0 ? softmax(v) : 2 * softmax(v)")
    assert "Stan would reject some values" in warning and "must be 1, but it is 2" in warning


DECLARED = (
    "data { int<lower=0> N; array[N] int<upper=3> k; matrix[N, 2] X; simplex[2] p; vector[0] none; } " + ONE
)
GOOD = {"N": 2, "k": [1, 3], "X": [[1, 2], [3, 4]], "p": [0.4, 0.6]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": [1, 4]}, r"k must be at most 3, but k\[2\] is 4"),
        ({"k": [1.5, 2]}, r"integers.*k\[1\] is 1.5"),
        ({"k": [1, np.nan]}, r"k\[2\] is nan"),
        ({"N": 1, "k": 1}, "write it as a list of one"),
        ({"k": 1}, r"k is declared with the sizes \[2\], but the data have it with no sizes"),
        ({"X": [1, 2, 3, 4]}, r"sizes \[2, 2\].*sizes \[4\]"),
        ({"X": [[1, 2], [3]]}, "X is not a rectangular"),
        ({"X": [[1, 2], ["NA", 4]]}, r"X\[2, 1\] is the text 'NA'"),
        ({"X": [[1, None], [3, 4]]}, r"X\[1, 2\] is null"),
        ({"p": [0.4, 0.5]}, "p must be probabilities that sum to 1"),
    ],
)
def test_data_are_checked_against_their_declarations(change, message):
    with pytest.raises(mx.ModelError, match=message):
        mx.from_stan(DECLARED, GOOD | change)


def test_missing_data_are_named():
    with pytest.raises(mx.ModelError, match="the data have no k"):
        mx.from_stan(DECLARED, {"N": 1})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_stans_json_is_read_as_editors_save_it(tmp_path, encoding):
    text = json.dumps(GOOD | {"X": [["Inf", "-Infinity"], ["NaN", 4]], "none": [], "note": "é"}, indent=1)
    (path := tmp_path / "data.json").write_text(text, encoding, newline="\r\n")
    np.testing.assert_equal(mx.from_stan(DECLARED, path)._prepared["X"], [[np.inf, -np.inf], [np.nan, 4]])


@pytest.mark.parametrize(
    ("text", "message"), [("N <- 2", "not JSON"), ('{"N": 1, "N": 2}', "'N' twice"), ("[1]", "object")]
)
def test_a_file_that_is_not_stans_json_is_refused(tmp_path, text, message):
    (path := tmp_path / "data.json").write_text(text)
    with pytest.raises(mx.InvalidArgumentError, match=message):
        mx.from_stan(DECLARED, path)


def test_includes_come_only_from_the_programs_folder_and_the_given_ones(tmp_path):
    for folder in "own", "library":
        (tmp_path / folder).mkdir()
    (tmp_path / "library/far.stan").write_text("real far(real x) { return x; }")
    (tmp_path / "own/near.stan").write_bytes(
        b"\xef\xbb\xbf// caf\xe9\r\n#include <far.stan>\r\nreal near(real x) {\r\n return far(x);\r\n}"
    )
    (tmp_path / "own/link.stan").symlink_to(tmp_path / "library/far.stan")
    (tmp_path / "own/bad.stan").write_text("\n\nreal bad(real x) { return y; }")
    path = tmp_path / "own/main.stan"

    def load(include, **options):
        path.write_text(
            f"functions {{\n// #include absent\n#include {include}\n}}\n{ONE} model {{ target += near(a); }}"
        )
        return mx.from_stan(path, **options)

    assert load('"near.stan"', include_paths=[tmp_path / "library"]).layout == {"a": ()}
    for include, message in [
        ("near.stan", "near.stan:2:1: there is no file 'far.stan'"),
        ("../library/far.stan", "main.stan:3:1: .* outside the program's folder"),
        (tmp_path / "library/far.stan", "there is no file"),
        ("link.stan", "outside the program's folder"),
        ("main.stan", "includes itself"),
        ("bad.stan", "bad.stan:3:27: y is not declared"),
    ]:
        with pytest.raises(mx.ModelError, match=message):
            load(include)


_TOKEN = re.compile(r"\w+(?:\.\d+)?|[-+*/<>=!|&.%]+|\S")


def mutated(seed):
    """Most changes swap a token for one of its kind, so that many programs get past the parser."""
    random = np.random.default_rng(seed)
    tokens = _TOKEN.findall(cases.path_of(random.choice(cases.PROGRAMS)).read_text())
    for _ in range(1 + (random.random() < 0.2)):
        at, change = random.integers(len(tokens)), random.random()
        kind = next((x for x in (r"\d", r"[a-zA-Z]", r"[-+*/<>=!|&.%]") if re.match(x, tokens[at])), ".")
        alike = [x for x in [*tokens, "0", "1000", "0.5", "-", "'", ":", "\0", "é"] if re.match(kind, x)]
        if change < 0.75:
            tokens[at] = random.choice(alike)
        else:
            tokens[at : at + 1] = [] if change < 0.9 else [tokens[at], random.choice(tokens)]
    return " ".join(tokens) + "\n"


@pytest.mark.parametrize(
    "start", [0, *(pytest.param(x, marks=pytest.mark.long) for x in range(200, 4000, 200))]
)
def test_a_mutated_program_ends_in_a_result_or_a_model_error(start, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STATEMENTS", 5000)
    results, data = 0, json.loads(cases.DATA.read_text())
    for seed in range(start, start + 200):
        try:
            results += bool(mx.from_stan(mutated(seed), data).layout)
        except mx.ModelError as error:
            assert re.match(r"program:\d+:\d+: ", str(error))
        except Exception as error:
            raise AssertionError(f"seed {seed}: {mutated(seed)}") from error
    assert 10 < results < 190
