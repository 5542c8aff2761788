"""TLS, tokens and owners, against real servers on loopback."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from typer.testing import CliRunner

import mixwell as mx
from mixwell.cli import app
from mixwell.v1 import data_pb2, resources_pb2, tensor_pb2
from mixwell.wire.channel import open_channel, warn_of_plain_token
from mixwell_server.access.policy import Access
from mixwell_server.access.tokens import parse_tokens
from mixwell_server.access.watched import Watched
from mixwell_server.base.settings import Settings
from mixwell_server.rpc.dispatch import SERVICES
from tests.authority import Authority
from tests.serving import SERVE, eventually, running_server

ADA, BOB, WRONG = (secrets.token_hex(16) for _ in range(3))
TOKENS = f"# the team\nada:{ADA}\nbob:{BOB}\n"

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="certificates are made with openssl")


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def team(authority, tmp_path_factory):
    """TLS and tokens, set by variables alone, among those that Kubernetes adds."""
    folder = tmp_path_factory.mktemp("team")
    tokens, log, (cert, key) = folder / "tokens", folder / "log", authority.issue("team")
    tokens.write_text(TOKENS)
    variables = {
        "TLS_CERT": cert,
        "TLS_KEY": key,
        "TOKEN_FILE": tokens,
        "DEVICE": "cpu",
        "LOG_LEVEL": "debug",
    }
    variables |= {"HEALTH_LISTEN": "127.0.0.1:0", "STATE_DIR": folder / "state", "TTL": "2d"}
    for service in "", "METRICS_", "HEALTH_":
        variables |= {f"{service}PORT": "tcp://127.0.0.1:1", f"{service}SERVICE_HOST": "127.0.0.1"}
    env = os.environ | {f"MIXWELL_{name}": str(value) for name, value in variables.items()}
    with log.open("w") as stderr, running_server(env=env, stderr=stderr) as server:

        def connect(token):
            return mx.connect(server.address, token=token, tls=authority.cert)

        yield SimpleNamespace(server=server, connect=connect, tokens=tokens, log=log, cert=cert, key=key)


@pytest.fixture(scope="module")
def mutual(authority):
    cert, key = authority.issue("mutual", "DNS:mixwell.test")
    flags = "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", authority.cert
    with running_server("--device", "cpu", "--health-listen", "127.0.0.1:0", *flags) as server:
        yield server


def owner_or_none(connect, *arguments, **options):
    try:
        with connect(*arguments, **options) as mw:
            return mw.info().owner
    except (mx.UnauthenticatedError, mx.UnavailableError):
        return None


def health(channel):
    return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30).status


@pytest.mark.parametrize(
    "header", [None, f"Bearer {WRONG}", f"Basic {ADA}", ADA, "Bearer ", f"Bearer {ADA}0"], ids=range(6)
)
def test_every_method_needs_a_token(team, authority, header):
    services = [service for service, _ in SERVICES]
    with open_channel(team.server.address, authority.cert) as channel:
        for method in (method for service in services for method in service.methods):
            call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
            refusal = call(iter([b""]), metadata=header and [("authorization", header)], timeout=30)
            assert refusal.code() == grpc.StatusCode.UNAUTHENTICATED, method.name


def test_a_refusal_says_what_to_do_and_is_counted(team):
    labels = {"method": "GetInfo", "code": "UNAUTHENTICATED"}
    before = team.server.metric("mixwell_rpc_errors_total", **labels)
    with pytest.raises(mx.UnauthenticatedError, match=r"missing.*MIXWELL_TOKEN"):
        team.connect(None)
    with pytest.raises(mx.UnauthenticatedError, match="ask the operator"):
        team.connect(WRONG)
    assert team.server.metric("mixwell_rpc_errors_total", **labels) == before + 2


def test_health_needs_no_token_and_reflection_does(team, authority):
    with open_channel(team.server.address, authority.cert) as channel:
        assert health(channel) == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError, match="token is missing"):
            ProtoReflectionDescriptorDatabase(channel).get_services()


def test_the_health_port_is_plaintext_and_serves_nothing_else(mutual):
    with open_channel(mutual.health_address, False) as channel:
        assert health(channel) == health_pb2.HealthCheckResponse.SERVING
    with pytest.raises(mx.MixwellError) as refusal:
        mx.connect(mutual.health_address)
    assert refusal.value.code == "UNIMPLEMENTED"
    probe = [sys.executable, "-m", "mixwell_server.probe"]
    for address, status in (mutual.health_address, 0), (mutual.address, 1):
        assert subprocess.run(probe, env=os.environ | {"MIXWELL_HEALTH_LISTEN": address}).returncode == status


def test_an_owner_sees_only_their_own(team):
    with team.connect(ADA) as ada, team.connect(BOB) as bob:
        values = np.arange(1_000_000.0)  # large enough for both streams
        data, gmm = ada.upload(values), ada.create_gmm([1.0], [[0.0]], [[[1.0]]])
        job = ada.submit_gmm_batch([[]], 1)
        for attempt in (
            lambda: bob.data(data.id),
            lambda: bob._transport.download(data.id, tensor_pb2.D_TYPE_FLOAT64, values.shape),
            lambda: bob.fit_gmm(data, n_components=1),
            lambda: bob.gmm(gmm.id),
            lambda: bob.job(job.id),
            lambda: bob.delete(data.id),
        ):
            with pytest.raises(mx.NotFoundError):
                attempt()
        assert bob.resources() == [] and {resource.owner for resource in ada.resources()} == {"ada"}
        np.testing.assert_array_equal(data.download(), values)


def test_a_repeated_request_id_does_not_fetch_another_owners_answer(team):
    with team.connect(ADA) as ada, team.connect(BOB) as bob:
        request = resources_pb2.DeleteResourceRequest(request_id="shared", id=ada.upload([1.0]).id)
        assert ada._transport.call(request) == ada._transport.call(request)
        with pytest.raises(mx.NotFoundError):
            bob._transport.call(request)


def test_calls_at_the_same_time_keep_their_own_owners(team):
    seen = {ADA: set(), BOB: set()}

    def ask(token):
        with team.connect(token) as mw:
            seen[token] |= {mw.info().owner for _ in range(100)}

    threads = [threading.Thread(target=ask, args=(token,)) for token in (ADA, BOB) * 3]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == {ADA: {"ada"}, BOB: {"bob"}}


def test_a_rotated_token_keeps_its_resources(team):
    old, new = secrets.token_hex(16), secrets.token_hex(16)
    team.tokens.write_text(f"{TOKENS}cyd:{old}\n")
    eventually(lambda: owner_or_none(team.connect, old))
    with team.connect(old) as before:
        data = before.upload([1.0, 2.0])
        team.tokens.write_text(f"{TOKENS}cyd:{new}\n")
        eventually(lambda: owner_or_none(team.connect, new))
        with pytest.raises(mx.UnauthenticatedError):  # an open connection is no way in
            before.info()
    team.tokens.write_text(f"{TOKENS}{new}\n")
    eventually(lambda: team.server.metric("mixwell_credentials_stale"))
    with team.connect(new) as after:
        assert after.data(data.id).download().tolist() == [1.0, 2.0]
    team.tokens.write_text(TOKENS)
    eventually(lambda: not team.server.metric("mixwell_credentials_stale"))
    assert not owner_or_none(team.connect, new) and new not in team.log.read_text()


def test_a_renewed_certificate_is_served_without_a_restart(team, authority):
    tls = mx.Tls(authority.cert, server_name="renewed.test")
    with team.connect(ADA) as earlier:
        assert not owner_or_none(mx.connect, team.server.address, token=ADA, tls=tls)
        assert authority.issue("team", "DNS:renewed.test,IP:127.0.0.1") == (team.cert, team.key)
        eventually(lambda: owner_or_none(mx.connect, team.server.address, token=ADA, tls=tls))
        assert earlier.info().owner == "ada"


def test_logs_have_request_ids_and_no_secrets(team, authority):
    header = data_pb2.UploadHeader(request_id="find\nme", dtype=tensor_pb2.D_TYPE_FLOAT32, shape=[1])
    with open_channel(team.server.address, authority.cert) as channel:
        upload = channel.stream_unary("/mixwell.v1.DataService/UploadData")
        messages = [data_pb2.UploadDataRequest(header=header).SerializeToString()]
        for token in WRONG, BOB:
            metadata = ("authorization", f"Bearer {token}"), ("x-request-id", "from a proxy")
            upload.future(iter(messages), metadata=metadata).exception()
    eventually(lambda: r"find\nme" in team.log.read_text())
    lines = [json.loads(line) for line in team.log.read_text().splitlines() if line.startswith("{")]
    calls = {line["request_id"]: line for line in lines if line["event"] == "call"}
    assert calls["from a proxy"]["code"] == "UNAUTHENTICATED" and calls["from a proxy"]["level"] == "warning"
    expected = {"method": "UploadData", "owner": "bob", "code": "INVALID_ARGUMENT", "level": "info"}
    assert expected.items() <= calls["find\nme"].items()
    published = team.log.read_text() + team.server.metrics_page()
    assert not any(secret in published for secret in (ADA, BOB, WRONG, team.key.read_text().splitlines()[2]))


@pytest.mark.parametrize(
    ("subject", "names", "owner"),
    [
        ("/CN=dee", "DNS:other", "dee"),
        ("/O=lab", "URI:spiffe://lab/eve", "spiffe://lab/eve"),
        ("/O=lab", "", "sha256:"),
    ],
)
def test_a_client_certificate_names_its_owner(mutual, authority, subject, names, owner):
    tls = mx.Tls(authority.cert, *authority.issue("client", names, subject), server_name="mixwell.test")
    with mx.connect(mutual.address, tls=tls) as mw:
        assert mw.info().owner.startswith(owner) and mw.resources() == []
        mw.upload([1.0])


def test_each_mistake_with_tls_gets_its_own_advice(mutual, authority, servers, tmp_path):
    stranger, pair = Authority(tmp_path), authority.issue("fay")
    for address, tls, advice in (
        (mutual.address, None, "If the server uses TLS"),
        (mutual.address, mx.Tls(stranger.cert, *pair, "mixwell.test"), "not trusted"),
        (mutual.address, mx.Tls(authority.cert, *pair), "another name"),
        (mutual.address, mx.Tls(authority.cert, server_name="mixwell.test"), "mutual TLS"),
        (mutual.address, mx.Tls(authority.cert, *stranger.issue("fay"), "mixwell.test"), "mutual TLS"),
        (servers("cpu").address, authority.cert, "does not use TLS"),
    ):
        with pytest.raises(mx.UnavailableError, match=advice):
            mx.connect(address, tls=tls)


def test_commands_take_credentials_from_flags_and_variables(team, mutual, authority, monkeypatch):
    def owner(*flags):
        return json.loads(CliRunner().invoke(app, ["status", "--json", *map(str, flags)]).stdout)["owner"]

    cert, key = authority.issue("gus")
    flags = "--client-cert", cert, "--client-key", key, "--tls-server-name", "mixwell.test"
    assert owner("--address", mutual.address, "--tls-ca", authority.cert, *flags) == "gus"
    for name, value in {
        "ADDRESS": team.server.address,
        "TOKEN": f"{BOB}\n",
        "TLS_CA": authority.cert,
    }.items():
        monkeypatch.setenv(f"MIXWELL_{name}", str(value))
    assert (owner(), owner("--token", ADA), owner_or_none(mx.connect)) == ("bob", "ada", "bob")
    assert "on disk, and expires after 2 days" in CliRunner().invoke(app, ["status"]).stdout
    assert not owner_or_none(mx.connect, tls=False)


def test_bad_client_credentials_are_refused_without_being_shown(team, authority):
    key = authority.key.read_text()
    for options, words in (
        ({"token": ADA.encode()}, "must be a string"),
        ({"token": f"{ADA}\n{ADA}"}, "one line"),
        ({"tls": 1}, "pass True"),
        ({"tls": ""}, "tls is empty"),
        ({"tls": authority.key}, "holds no certificate"),
        ({"tls": mx.Tls(cert=authority.cert)}, "needs both"),
        ({"tls": mx.Tls(cert=authority.cert, key=key)}, "cannot be read"),
        ({"tls": mx.Tls(cert=authority.cert, key=key.encode())}, "is a bytes"),
    ):
        with pytest.raises(mx.InvalidArgumentError, match=words) as refusal:
            mx.connect(team.server.address, **options)
        assert ADA not in str(refusal.value) and key.splitlines()[1] not in str(refusal.value)


def test_a_token_in_plain_text_beyond_loopback_gets_a_warning(recwarn):
    for address, tls in ("127.0.0.1:1", None), ("gpu-7:1", False), ("gpu-7:1", True):
        warn_of_plain_token(address, ADA, tls)
    assert not recwarn
    with pytest.warns(mx.MixwellWarning, match="plain text"):
        warn_of_plain_token("gpu-7:1", ADA, None)


def test_listening_beyond_loopback_needs_authentication_or_the_flag(authority, tmp_path):
    """`Access` binds nothing, and the command would stop at its --ttl before it did."""
    (tmp_path / "tokens").write_text(TOKENS)
    tls = {"tls_cert": str(authority.cert), "tls_key": str(authority.key)}
    for listen in "0.0.0.0:1", "[::]:1", "gpu-7:1":
        for open_to_all in {}, tls:
            with pytest.raises(mx.InvalidArgumentError, match="--allow-unauthenticated"):
                Access(Settings(listen, **open_to_all))
        Access(Settings(listen, allow_unauthenticated=True))
        Access(Settings(listen, token_file=str(tmp_path / "tokens")))
        Access(Settings(listen, tls_client_ca=str(authority.cert), **tls))
    done = subprocess.run(
        [*SERVE, "--listen", "0.0.0.0:0", "--device", "cpu", "--ttl", "bad"], capture_output=True, text=True
    )
    assert done.returncode == 1 and "--allow-unauthenticated" in done.stderr


def test_bad_server_credentials_stop_the_start_without_being_shown(authority, tmp_path):
    cert, key = map(str, authority.issue("own"))
    locked, empty = str(tmp_path / "locked.key"), tmp_path / "empty"
    empty.write_text("# nobody yet\n")
    subprocess.run(
        ["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:word", "-out", locked], check=True
    )
    for flags, words in (
        ({"tls_cert": cert}, "--tls-key is missing"),
        ({"tls_client_ca": cert}, "--tls-cert is missing"),
        ({"tls_cert": key, "tls_key": cert}, "--tls-cert holds no certificate"),
        ({"tls_cert": cert, "tls_key": str(authority.key)}, "KEY_VALUES_MISMATCH"),
        ({"tls_cert": cert, "tls_key": locked}, "encrypted"),
        ({"tls_cert": cert, "tls_key": key, "tls_client_ca": str(empty)}, "--tls-client-ca holds no"),
        ({"token_file": ""}, "is empty"),
        ({"token_file": str(empty)}, "no tokens"),
        ({"token_file": f"ada:{ADA}"}, "cannot be read"),
    ):
        with pytest.raises(mx.InvalidArgumentError, match=words) as refusal:
            Access(Settings(**flags))
        assert ADA not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", [":", ": ", " ", "\t", "=", ","])
def test_token_files_come_in_many_forms(encoding, separator):
    text = f"\r\n # note\r\nzoë@lab{separator}{ADA}== \r\nzoë@lab{separator}{BOB}"
    assert parse_tokens(text.encode(encoding)) == parse_tokens(f"zoë@lab:{ADA}==\nzoë@lab:{BOB}\n".encode())
    assert list(parse_tokens(text.encode(encoding)).values()) == ["zoë@lab"] * 2


@pytest.mark.parametrize(
    "line", [BOB, f"{BOB}==", f"{BOB}:bob", f"bob:{BOB} {BOB}", f'bob:"{BOB}"', f"bob:{ADA}"], ids=range(6)
)
def test_a_bad_token_line_is_named_by_its_number_alone(line):
    with pytest.raises(mx.InvalidArgumentError, match="line 2 of --token-file") as refusal:
        parse_tokens(f"ada:{ADA}\n{line}".encode())
    assert ADA not in str(refusal.value) and BOB not in str(refusal.value)


def test_a_file_caught_half_written_is_not_used(tmp_path):
    path = tmp_path / "tokens"
    path.write_text(TOKENS)
    watched, owners = Watched({"--token-file": str(path)}, parse_tokens), []
    for text in "", TOKENS, TOKENS, "", "":
        path.write_text(text)
        watched.poll()
        owners.append(len(watched.value))
    assert owners == [2, 2, 2, 2, 0]
