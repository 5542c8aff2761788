import re
from dataclasses import fields
from pathlib import Path

import mixwell as mx
from mixwell.cli.remote import Remote
from mixwell_server.base.settings import Settings

NAMES = [field.name for field in fields(Settings) if field.name != "private"]


def test_every_flag_is_documented_with_its_variable():
    manual = (Path(__file__).parents[2] / "docs/server.md").read_text()
    rows = set(re.findall(r"^\| `(--[a-z-]+)` \| `(MIXWELL_\w+)`", manual, re.MULTILINE))
    assert {(f"--{name.replace('_', '-')}", f"MIXWELL_{name.upper()}") for name in NAMES} <= rows


def test_no_variable_is_one_that_kubernetes_sets_or_has_two_meanings():
    client = [field.name for field in fields(Remote)]
    assert not [name for name in NAMES + client if re.search(r"(^|_)(port|host|addr|proto)(_|$)", name)]
    assert not set(NAMES) & set(client)


def test_a_private_server_ignores_the_variables_of_a_shared_one(monkeypatch):
    monkeypatch.delenv("MIXWELL_ADDRESS", raising=False)
    monkeypatch.setenv("MIXWELL_DEVICE", "cpu")
    for name in {*NAMES, "tls_ca", "token"} - {"device"}:
        monkeypatch.setenv(f"MIXWELL_{name.upper()}", "/dev/null/nonsense")
    with mx.connect() as mw:
        info = mw.info()
    assert info.device.startswith("cpu") and info.owner == "anonymous" and not info.durable
