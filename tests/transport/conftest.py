import contextlib
import datetime
import ipaddress
import socket
import ssl
import threading

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from outbox.transport.client import Client
from outbox.transport.curl import CurlClient
from outbox.transport.endpoint import Endpoint


@pytest.fixture(params=[Client, CurlClient])
def client(request):
    """`client(url_or_port, ...)` makes a client of each kind in turn."""

    def make(where, **options):
        return request.param(Endpoint(url=f"http://127.0.0.1:{where}" if isinstance(where, int) else where, **options))

    return make


@pytest.fixture
def post(client):
    return lambda where, body=b"{}", **options: client(where, **options).post("/hook", body, webhook_id="msg_1")


@pytest.fixture
def raw_server():
    """`raw_server(talk)` gives the port of a loopback server that calls `talk(connection)` for each client."""
    with contextlib.ExitStack() as sockets:

        def start(talk):
            listening = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
            sockets.callback(listening.shutdown, socket.SHUT_RDWR)

            def serve():
                while True:
                    try:
                        connection = listening.accept()[0]
                    except OSError:
                        return
                    threading.Thread(target=converse, args=[connection], daemon=True).start()

            def converse(connection):
                with connection, contextlib.suppress(OSError):
                    talk(connection)

            threading.Thread(target=serve, daemon=True).start()
            return listening.getsockname()[1]

        yield start


@pytest.fixture
def certificate(tmp_path):
    """The path of a self-signed certificate for 127.0.0.1, and a server context that presents it."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    (tmp_path / "cert.pem").write_bytes(signed.public_bytes(pem))
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "key.pem").write_bytes(private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    return str(tmp_path / "cert.pem"), context
