"""The public surface, in sections that each give a description of every name.

All of it is found through public behaviour or by searching, so that the code behind it is free to move.
"""

import ast
import importlib
import inspect
import logging
import re
import runpy
from pathlib import Path
from unittest import mock

import typer
from prometheus_client import REGISTRY

import mixwell as mx
import mixwell_kernels
import mixwell_server
from tests.promises import python_api, wire

GRAPH_PAGE = Path(__file__).parents[2] / "docs/graph.md"
# Values of the `kind` label of mixwell_ray_units_total. Only a running cluster shows them.
RAY_KINDS = "advance_chains", "fit_batch", "start_chains", "sweep_rows", "warm_up_chains"


def broken(promised, found):
    """A line for each name of a section that is gone, or has changed in a way that a user could notice."""
    return [
        f"{name}: was {old}, is {found.get(name, 'gone')}"
        for name, old in promised.items()
        if name not in found or not _keeps(old, found[name])
    ]


def _keeps(old, new):
    if isinstance(old, int):  # a limit
        return new >= old
    if old != new and all(text.startswith("(") and " returns " not in text for text in (old, new)):
        return python_api.accepts_every_call(old, new)
    return old == new


def commands():
    """The commands and flags of `python -m mixwell` and `python -m mixwell_server`."""
    found = {}
    for package in "mixwell", "mixwell_server":
        with mock.patch.object(typer.Typer, "__call__", autospec=True) as started:
            runpy.run_module(package, run_name="__main__")
        found |= describe_command(package, typer.main.get_command(started.call_args.args[0]))
    return found


def describe_command(name, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each not in arguments]
    found = {name: f"requires {[each.opts[0] for each in command.params if each.required]}"}
    for place, argument in enumerate(arguments):
        found[f"{name} argument {place}"] = _describe_parameter(argument)
    prefix = command.context_settings.get("auto_envvar_prefix")
    for option in options:
        for flag in *option.opts, *option.secondary_opts:
            found[f"{name} {flag}"] = _describe_parameter(option)
        automatic = prefix and option.allow_from_autoenv and f"{prefix}_{option.name.upper()}"
        if variable := option.envvar or automatic:
            found[f"{name} ${variable}"] = f"sets {option.opts[0]}"
    for word, subcommand in getattr(command, "commands", {}).items():
        found |= describe_command(f"{name} {word}", subcommand)
    return found


def _describe_parameter(parameter):
    kind = "switch" if getattr(parameter, "is_flag", False) else "value"
    return f"{'repeated ' * parameter.multiple}{kind}, default {parameter.default!r}"


def variables():
    """The environment variables that the source names. Those of the server's flags are in `commands`."""
    packages = mx, mixwell_server, mixwell_kernels
    texts = [path.read_text() for package in packages for path in _sources(package)]
    return {name: "variable" for text in texts for name in re.findall(r'"(MIXWELL_[A-Z_]+)"', text)}


def metrics(server):
    """A server's page shows labels only once they have values, and Ray's metrics only with a cluster."""
    _import_server()
    with mx.connect(server.address) as mw:
        held = mw.upload([[1.0]])  # quotas are shown for owners who hold something
        page = re.findall(r"^# TYPE (mixwell_\w+) (\w+)$", server.metrics_page(), re.MULTILINE)
        labels = {sample.name: sample.labels for sample in server.samples()}
        held.delete()
    kinds = {name: kind for name, kind in page if not name.endswith("_created")}
    for collector in REGISTRY._collector_to_names:
        if getattr(collector, "_name", "").startswith("mixwell_"):
            name = collector._name + "_total" * (collector._type == "counter")
            kinds[name], labels[name] = collector._type, collector._labelnames
    return {name: f"{kind} by {sorted(labels[name])}" for name, kind in kinds.items()}


def ray_kinds():
    """Each is the label of a unit of work. tests/server/cluster checks that they reach the metrics."""
    nodes = [node for path in _sources(mixwell_server) for node in ast.walk(ast.parse(path.read_text()))]
    names = {node.value for node in nodes if isinstance(node, ast.Constant)}
    return {kind: "kind" for kind in RAY_KINDS if kind in names}


def loggers():
    """The values of the logs' `logger` field. The two that only carry a level are left out."""
    _import_server()
    return {
        name: "logger"
        for name, logger in logging.root.manager.loggerDict.items()
        if re.match(r"mixwell\w*\.", name) and isinstance(logger, logging.Logger)
    }


def limits(server):
    with mx.connect(server.address) as mw:
        return mw.info().limits


def operations(server):
    """The words of docs/graph.md that the server does not refuse as it does an unknown operation."""
    with mx.connect(server.address) as mw:

        def refusal(operation):
            graph = mx.Graph()
            graph.node(operation, [], (), ())
            try:
                mw.source(graph)
            except mx.InvalidArgumentError as error:
                return str(error)

        unknown = refusal("no_operation")
        words = set(re.findall(r"`([a-z]\w*)`", GRAPH_PAGE.read_text()))
        return {x: "operation" for x in words if refusal(x) != unknown.replace("no_operation", x)}


def _sources(package):
    return sorted(Path(inspect.getfile(package)).parent.rglob("*.py"))


def _import_server():
    root = Path(inspect.getfile(mixwell_server)).parents[1]
    for path in _sources(mixwell_server):
        if path.stem != "__main__":
            parts = path.relative_to(root).with_suffix("").parts
            importlib.import_module(".".join(parts).removesuffix(".__init__"))


# Each takes a running server.
SECTIONS = {
    "client": lambda server: python_api.describe(mx),
    "kernels": lambda server: python_api.describe(mixwell_kernels),
    "commands": lambda server: commands(),
    "variables": lambda server: variables(),
    "metrics": metrics,
    "ray_kinds": lambda server: ray_kinds(),
    "loggers": lambda server: loggers(),
    "limits": limits,
    "operations": operations,
    "wire": lambda server: wire.from_stubs(),
}
