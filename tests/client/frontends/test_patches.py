"""Tracing patches parts of the libraries, for its own thread. These fail when a library changes one."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mixwell as mx


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(timeout=60)


class TestNumPyro:
    @pytest.fixture(autouse=True)
    def libraries(self):
        self.jax, self.numpyro = pytest.importorskip("jax"), pytest.importorskip("numpyro")
        self.contexts = pytest.importorskip("mixwell.frontends.numpyro.contexts")

    def traced(self, array, context):
        """JAX remembers its copy of the array for as long as the result lives."""
        with context:
            return self.jax.make_jaxpr(lambda x: self.jax.lax.sin(array) + x)(1.0)

    def dtypes(self, array, *contexts):
        return [x.out_avals[0].dtype for x in [self.traced(array, context) for context in contexts]]

    def test_jax_still_confuses_the_precisions_of_an_array(self):
        """Once this fails on the lowest release that is supported, `_private_views` can go."""
        found = self.dtypes(np.ones(2), self.jax.enable_x64(False), self.jax.enable_x64(True))
        assert found == [np.float32, np.float32]

    def test_views_keep_the_precisions_apart_in_either_order(self):
        single, double = self.jax.enable_x64, self.contexts.on_cpu
        assert self.dtypes(np.ones(2), single(False), double(True)) == [np.float32, np.float64]
        assert self.dtypes(np.ones(2), double(True), single(False)) == [np.float64, np.float32]

    def test_a_support_that_depends_on_a_latent_is_checked_with_jax(self):
        def log_prob(bound):
            return self.numpyro.distributions.Pareto(bound, 2.0, validate_args=True).log_prob(np.ones(2))

        with pytest.raises(self.jax.errors.TracerArrayConversionError):
            self.jax.make_jaxpr(log_prob)(0.5)
        with self.contexts.on_cpu(True):
            assert self.jax.make_jaxpr(log_prob)(0.5).out_avals[0].shape == (2,)

    def test_only_this_thread_s_checks_are_deferred_and_all_is_restored(self):
        def invalid():
            return self.numpyro.distributions.Exponential(-1.0, validate_args=True)

        def patched():
            return self.jax._src.dtypes.canonicalize_value, dict(
                vars(self.numpyro.distributions.Distribution)
            )

        before = patched()
        with self.contexts.on_cpu(True), self.contexts.deferred_checks() as checks:
            invalid()
            with pytest.raises(ValueError, match="invalid rate"):
                on_another_thread(invalid)
        assert [value for _, value in checks] == [-1.0]
        assert patched() == before


class TestPyMC:
    @pytest.fixture(autouse=True)
    def libraries(self):
        self.pm, self.pytensor = pytest.importorskip("pymc"), pytest.importorskip("pytensor")
        self.contexts = pytest.importorskip("mixwell.frontends.pymc.contexts")

    def settings(self):
        config = self.pytensor.config
        return config.cxx, config.mode, config.traceback__limit, self.pytensor.compile.get_default_mode()

    def test_other_threads_keep_their_settings_while_a_model_is_traced(self):
        seen = []

        def logp(value):
            seen.append((self.settings(), on_another_thread(self.settings)))
            return -(value**2)

        with self.pm.Model() as model:
            self.pm.CustomDist("x", logp=logp)
        before = self.settings()
        mx.from_pymc(model)
        ours, theirs = seen[-1]
        assert ours == ("", "FAST_COMPILE", 0, self.pytensor.compile.get_mode("FAST_COMPILE"))
        assert theirs == before == self.settings() != ours

    def test_a_setting_that_another_thread_makes_meanwhile_is_kept(self):
        config = self.pytensor.config
        with config.change_flags(traceback__limit=5):
            with contextlib.suppress(KeyError), self.contexts.in_python():
                on_another_thread(lambda: setattr(config, "traceback__limit", 3))
                raise KeyError
            assert config.traceback__limit == 3

    def test_only_this_thread_s_reads_are_watched(self):
        ours, theirs = (self.pytensor.shared(1.0, name) for name in ("ours", "theirs"))
        with self.contexts.in_python(), self.contexts.watching_reads() as names:
            on_another_thread(theirs.get_value)
            assert (ours + 1).eval() == 2 and set(names) == {"ours"}
            theirs.get_value()
        assert set(names) == {"ours", "theirs"}
