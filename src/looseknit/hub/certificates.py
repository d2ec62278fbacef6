"""A hub is its own certificate authority, which its invitations pin."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from looseknit.cluster.hub.dialing import CERTIFIED_NAME

_AUTHORITY = x509.Name.from_rfc4514_string("CN=looseknit")
# A member's wrong clock must not shut it out, and a job must not end on a date.
_SINCE, _UNTIL = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)


def authority_certificate(seed: bytes) -> x509.Certificate:
    """The same bytes each time, as Ed25519 signs without chance."""
    key = Ed25519PrivateKey.from_private_bytes(seed)
    builder = _builder(_AUTHORITY, key).serial_number(1)
    return builder.add_extension(x509.BasicConstraints(True, 0), critical=True).sign(key, None)


def server_identity(authority_seed: bytes, hosts: Iterable[str]) -> tuple[str, str]:
    """A new certificate and its key, in PEM. Hubs know each other by their `hosts`."""
    key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=hub")
    names = x509.SubjectAlternativeName([_general_name(h) for h in (CERTIFIED_NAME, *hosts)])
    builder = _builder(name, key).serial_number(x509.random_serial_number())
    signer = Ed25519PrivateKey.from_private_bytes(authority_seed)
    certificate = builder.add_extension(names, critical=False).sign(signer, None)
    pkcs8 = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return as_pem(certificate), key.private_bytes(serialization.Encoding.PEM, *pkcs8).decode()


def as_pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


def as_der(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.DER)


def _builder(subject: x509.Name, key: Ed25519PrivateKey) -> x509.CertificateBuilder:
    builder = x509.CertificateBuilder().issuer_name(_AUTHORITY).subject_name(subject)
    return builder.public_key(key.public_key()).not_valid_before(_SINCE).not_valid_after(_UNTIL)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())
