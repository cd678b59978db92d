"""Mutual TLS from the shared secret.

Every peer derives the same certificate authority from the secret and signs its own certificate with it,
so a handshake succeeds exactly when both ends know the secret.
"""

from dataclasses import dataclass, field
from datetime import datetime, timezone

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# Certificates prove membership, not a host, so all carry this one name, which no DNS can hold.
SERVER_NAME = "peer.invalid"

_AUTHORITY_NAME = "peer authority"
_P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551


@dataclass(frozen=True)
class Credentials:
    """PEM: the authority's certificate, and this peer's own key and certificate."""

    authority: bytes
    key: bytes = field(repr=False)
    certificate: bytes


def derive_credentials(secret: str) -> Credentials:
    """The secret's authority, and a new key signed by it."""
    # 128 bits more than the curve's order, so that the remainder has no usable bias.
    hkdf = HKDF(hashes.SHA256(), length=48, salt=None, info=b"gossip-peer certificate authority 1")
    seed = int.from_bytes(hkdf.derive(secret.encode(errors="surrogateescape")), "big")
    signer = ec.derive_private_key(seed % (_P256_ORDER - 1) + 1, ec.SECP256R1())
    authority = _draft(_AUTHORITY_NAME, signer).add_extension(x509.BasicConstraints(True, 0), critical=True)

    key = ec.generate_private_key(ec.SECP256R1())
    both_ends = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    certificate = (
        _draft(SERVER_NAME, key)
        .add_extension(x509.BasicConstraints(False, None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        .add_extension(both_ends, critical=False)
    )
    return Credentials(
        authority=authority.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM),
        key=key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        certificate=certificate.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM),
    )


def _draft(subject: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, _AUTHORITY_NAME)]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # Valid at any time, so that a wrong wall clock has no effect.
        .not_valid_before(datetime(1970, 1, 1, tzinfo=timezone.utc))
        .not_valid_after(datetime(9999, 12, 31, 23, 59, 59, tzinfo=timezone.utc))
    )
