"""`evit serve`: what it refuses before it starts, its token files, and TLS."""

import datetime
import ipaddress
import socket
import subprocess
import sys

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from evit_base.errors import EvitError
from evit_jax.search import web
from evit_jax.search.protocol import client_token, server_tokens

TOKEN = "0123456789abcdef"


def write_certificate(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + datetime.timedelta(days=1))
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / "cert.pem", folder / "key.pem"


@pytest.fixture
def binds(monkeypatch):
    """Lists the addresses that the server would take, and stops it there, so that none is ever opened."""
    addresses = []

    def note(host, *_):
        addresses.append(host)
        raise EvitError("stopped at binding")

    monkeypatch.setattr(web, "bind", note)
    return addresses


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "", "0", "192.0.2.1", "localhost.example"])
def test_beyond_loopback_it_needs_a_token_before_it_binds(evit, binds, tmp_path, monkeypatch, address):
    monkeypatch.setenv("EVIT_TOKEN", " ")
    outcome = evit("serve", tmp_path / "index", "--host", address)
    assert (outcome.status, outcome.err.count("\n"), "--token-file" in outcome.err) == (1, 1, True)
    assert (binds, list(tmp_path.iterdir())) == ([], [])
    monkeypatch.setenv("EVIT_TOKEN", TOKEN)
    assert "in the clear" in evit("serve", tmp_path / "index", "--host", address).err
    assert binds == [address]


def test_it_listens_on_loopback_by_default(evit, binds, tmp_path):
    evit("serve", tmp_path / "index")
    assert binds == ["127.0.0.1"]


def test_mistakes_get_one_line_and_make_no_index(evit, tmp_path):
    certificate, key = write_certificate(tmp_path)
    (tmp_path / "empty").write_text("# no token yet\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, cause in (
            ([], "already in use"),
            (["--port", 70000], "no port"),
            (["--token-file", tmp_path / "empty"], "holds no token"),
            (["--token-file", tmp_path / "absent"], "absent"),
            (["--tls-key", key], "--tls-cert"),
            (["--tls-cert", key, "--tls-key", certificate], "PEM"),
            (["--tls-cert", certificate, "--tls-key", tmp_path / "absent"], "absent"),
            (["--change-model"], "give --model"),
            (["--max-body", 0], "--max-body"),
            (["--shield", tmp_path], "--shield-public"),
        ):
            outcome = evit("serve", tmp_path / "index", "--port", taken.getsockname()[1], *options)
            assert (outcome.status, outcome.err.count("\n"), cause in outcome.err) == (1, 1, True), outcome
    assert not (tmp_path / "index").exists()


def test_token_files_as_editors_save_them(tmp_path, monkeypatch):
    path = tmp_path / "tokens"
    path.write_bytes(b"\xef\xbb\xbf# ours\r\n\r\n  a\tRead-Only # guest\r\nb \r\nread-only c\r\nd read-write")
    monkeypatch.setenv("EVIT_TOKEN", "e\n")
    assert server_tokens(path) == {"a": False, "b": True, "c": False, "d": True, "e": True}
    assert (client_token(path), client_token(None)) == ("b", "e")


@pytest.mark.parametrize(
    "text", ["secret readonly", "secret,read-only", "read-only", "secret\nsecret read-only", "secreté"]
)
def test_a_doubtful_token_line_is_refused_without_being_quoted(tmp_path, text):
    (tmp_path / "tokens").write_text(text, "utf-8")
    with pytest.raises(EvitError, match="line") as caught:
        server_tokens(tmp_path / "tokens")
    assert "secret" not in str(caught.value).removeprefix(str(tmp_path))


def test_a_new_index_with_the_packaged_model_over_tls(evit, serve, archive, tmp_path, monkeypatch):
    certificate, key = write_certificate(tmp_path)
    monkeypatch.setenv("EVIT_TOKEN", TOKEN)
    process, url = serve(tmp_path / "index", "--tls-cert", certificate, "--tls-key", key)
    assert url.startswith("https://127.0.0.1:")
    evit(
        "encrypt",
        archive.photos / "kind1",
        tmp_path / "cipher",
        "--key",
        archive.key_file,
        "--keep-names",
        "--scheme",
        "shuffled",
    )
    assert "--ca-file" in evit("push", tmp_path / "cipher", url).err
    assert evit("push", tmp_path / "cipher", url, "--ca-file", certificate).status == 0
    found = evit("search", url, archive.photos / "kind1/photo2.jpg", "-k", 1, "--ca-file", certificate)
    assert found.out == "1.0000\tphoto2.jpg\n"
    process.terminate()
    log = process.stderr.read()
    assert ("Traceback" in log, TOKEN in log, log.count(" PUT /images/photo")) == (False, False, 6)


def test_the_client_never_loads_jax():
    code = "import sys, evit_jax.client.push, evit_jax.client.results; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
