"""Main offers all that each release did, and each guard notices a break."""

import dataclasses
import json
import logging
import runpy
import shutil
import sys

import pytest
import typer
from prometheus_client import REGISTRY

import mixwell as mx
from tests.promises import RELEASES, python_api, surface, wire

SURFACES = {x.name: json.loads((x / "surface.json").read_text()) for x in sorted(RELEASES.iterdir())}
FIRST = SURFACES["0.1.0"]
EXTRAS = {"client": "sklearn", "metrics": "ray", "loggers": "ray"}


def names(lines):
    return [line.partition(": was")[0] for line in lines]


@pytest.mark.parametrize("section", surface.SECTIONS)
def test_main_offers_all_that_each_release_did(section, servers):
    pytest.importorskip(EXTRAS.get(section, "mixwell"))
    found = surface.SECTIONS[section](servers("cpu"))
    for version, promised in SURFACES.items():
        assert promised[section]
        broken = surface.broken(promised[section], found)
        assert not broken, "\n".join([f"release {version} promised:", *broken])


def test_the_stubs_match_proto():
    assert wire.from_stubs() == wire.from_proto(), "run `make stubs`"


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_servers_tools_run_as_modules(servers, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["probe", servers("cpu").address])
    runpy.run_module("mixwell_server.probe", run_name="__main__")
    monkeypatch.setattr(sys, "argv", ["probe", "off"])
    with pytest.raises(SystemExit, match="health port"):
        runpy.run_module("mixwell_server.probe", run_name="__main__")
    monkeypatch.setattr(sys, "argv", ["rebuild", str(tmp_path)])
    with pytest.raises(SystemExit, match="--state-dir"):
        runpy.run_module("mixwell_server.rebuild", run_name="__main__")


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        ("(a, b=1, d=None, *, c=2)", True),
        ("(a, b=1, *, d=None, c=2, **more)", True),
        ("(a=0, b=1, *, c=2)", True),
        ("(a, b=1)", False),
        ("(a, renamed=1, *, c=2)", False),
        ("(a, b=1.0, *, c=2)", False),
        ("(a, b, *, c=2)", False),
        ("(a, d=None, b=1, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, /, b=1, *, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
    ],
)
def test_a_signature_may_only_gain_options(new, kept):
    assert (not surface.broken({"f": "(a, b=1, *, c=2)"}, {"f": new})) == kept


def test_a_new_option_may_not_take_the_place_of_star_args():
    assert not python_api.accepts_every_call("(a, *shape)", "(a, b=1, *shape)")
    assert python_api.accepts_every_call("(a, *shape)", "(a, *shape, b=1)")


def test_a_limit_may_only_rise():
    assert names(surface.broken({"a": 8, "b": 8, "c": 8}, {"a": 9, "b": 7})) == ["b", "c"]


def test_breaks_of_the_client_are_noticed(monkeypatch):
    pytest.importorskip("sklearn")
    swapped = [("num_steps", int, 10), ("step_size", float, 0.1), ("target_accept", float, 0.8)]
    monkeypatch.setattr(mx, "HMC", dataclasses.make_dataclass("HMC", swapped, namespace={}))
    monkeypatch.setattr(mx.HMC, "__module__", "mixwell")
    monkeypatch.setattr(mx, "__all__", [name for name in mx.__all__ if name != "scan"])
    monkeypatch.setattr(mx.Chains.step, "__defaults__", (2,))
    monkeypatch.delattr(mx.JobStatus, "ended")
    monkeypatch.delattr(type(mx.Graph().value(1)), "cumsum")
    monkeypatch.setattr(mx, "ModelError", type("ModelError", (mx.MixwellError,), {"__module__": "mixwell"}))
    assert names(surface.broken(FIRST["client"], python_api.describe(mx))) == [
        "mixwell.<Value>.cumsum",
        "mixwell.Chains.step",
        "mixwell.HMC()",
        "mixwell.JobStatus.ended",
        "mixwell.ModelError is a InvalidArgumentError",
        "mixwell.ModelError is a ValueError",
        "mixwell.scan",
    ]


def test_breaks_of_a_command_are_noticed():
    def described(function, prefix="X"):
        app = typer.Typer(add_completion=False)
        app.command(context_settings={"auto_envvar_prefix": prefix})(function)
        return surface.describe_command("x", typer.main.get_command(app))

    def release(seed: int = 1): ...
    def longer(seed: int = 1, thin: int = 1): ...
    def other_default(seed: int = 2): ...
    def needs_more(file: str, seed: int = 1): ...

    promised = described(release)
    assert names(surface.broken(promised, described(longer))) == []
    assert names(surface.broken(promised, described(other_default))) == ["x --seed"]
    assert names(surface.broken(promised, described(needs_more))) == ["x"]
    assert names(surface.broken(promised, described(release, None))) == ["x $X_SEED"]


def test_a_renamed_label_or_logger_is_noticed(servers, monkeypatch):
    pytest.importorskip("ray")
    before = surface.loggers()
    monkeypatch.delitem(logging.root.manager.loggerDict, "mixwell_server.calls")
    assert names(surface.broken(before, surface.loggers())) == ["mixwell_server.calls"]
    monkeypatch.setattr(REGISTRY._names_to_collectors["mixwell_ray_units"], "_labelnames", ("unit", "node"))
    assert names(surface.broken(FIRST["metrics"], surface.metrics(servers("cpu")))) == [
        "mixwell_ray_units_total"
    ]


def test_a_ray_kind_that_is_gone_is_not_found(monkeypatch):
    monkeypatch.setattr(surface, "RAY_KINDS", ("sweep_rows", "step_chains"))  # the second is a handler's name
    assert list(surface.ray_kinds()) == ["sweep_rows"]


def test_a_documented_operation_that_the_server_lacks_is_not_found(servers, tmp_path, monkeypatch):
    (page := tmp_path / "graph.md").write_text("`add` `plus` `trigamma`")
    monkeypatch.setattr(surface, "GRAPH_PAGE", page)
    assert list(surface.operations(servers("cpu"))) == ["add"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("string op = 1;", "string op = 8;"),
        ("string op = 1;", "string operation = 1;"),
        ("string op = 1;", "bytes op = 1;"),
        ("string op = 1;", "repeated string op = 1;"),
        ("string op = 1;", "oneof kind { string op = 1; }"),
        ("TERM_ROLE_JACOBIAN = 2;", "TERM_ROLE_JACOBIAN = 4;"),
        ("returns (stream FitVaeResponse)", "returns (FitVaeResponse)"),
        ("service InfoService", "service FactService"),
    ],
)
def test_breaks_of_the_wire_are_noticed(tmp_path, old, new):
    for path in shutil.copytree(wire.PROTO, tmp_path / "proto").rglob("*.proto"):
        path.write_text(path.read_text().replace(old, new))
    changed = wire.from_proto(tmp_path / "proto")
    assert surface.broken(FIRST["wire"], changed) and changed != wire.from_stubs()
