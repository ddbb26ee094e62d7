"""A cluster's own certificate authority. This is the only module that needs the `init` extra.

Strict verification wants key identifiers throughout, and an authority whose constraints are
critical and whose key usage is stated.
"""

import secrets
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from keelmq.cli.commands.init.plan import as_ip
from keelmq.protocol.errors import InvalidArgument

_AUTHORITY_LIFE = timedelta(days=20 * 365)
# A host whose clock is behind must accept a new certificate too.
_BACKDATING = timedelta(days=1)


class Authority:
    def __init__(self, key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> None:
        self._key = key
        self._certificate = certificate
        self.key_pem = _key_pem(key)
        self.certificate_pem = certificate.public_bytes(serialization.Encoding.PEM)

    @classmethod
    def create(cls) -> Self:
        key = ec.generate_private_key(ec.SECP256R1())
        # A client that trusts two clusters finds each one's authority by its name.
        name = _name(f"KeelMQ authority {secrets.token_hex(4)}")
        certificate = (
            _builder(name, key, datetime.now(UTC) + _AUTHORITY_LIFE, is_authority=True)
            .issuer_name(name)
            .sign(key, hashes.SHA256())
        )
        return cls(key, certificate)

    @classmethod
    def load(cls, key_pem: bytes, certificate_pem: bytes) -> Self:
        try:
            key = serialization.load_pem_private_key(key_pem, None)
            certificate = x509.load_pem_x509_certificate(certificate_pem)
        except (ValueError, TypeError):
            raise InvalidArgument(
                "the authority's ca.key or ca.pem is damaged, or the key has a password"
            ) from None
        if (
            not isinstance(key, ec.EllipticCurvePrivateKey)
            or key.public_key() != certificate.public_key()
        ):
            raise InvalidArgument("the authority's ca.key is not the key of its ca.pem")
        return cls(key, certificate)

    def expiry_after(self, days: int) -> datetime:
        expiry = datetime.now(UTC) + timedelta(days=days)
        end = self._certificate.not_valid_after_utc
        if expiry > end:
            raise InvalidArgument(
                f"a certificate for {days} days would outlast its authority, which ends on "
                f"{end:%Y-%m-%d}: give fewer --days"
            )
        return expiry

    def issue(self, names: list[str], expiry: datetime) -> bytes:
        """Return a new certificate with its key. As one file, they are replaced in one step."""
        key = ec.generate_private_key(ec.SECP256R1())
        alternatives = [
            x509.DNSName(name) if (ip := as_ip(name)) is None else x509.IPAddress(ip)
            for name in dict.fromkeys(names)
        ]
        issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = (
            _builder(_name(f"KeelMQ {names[0]}"[:64]), key, expiry, is_authority=False)
            .issuer_name(self._certificate.subject)
            .add_extension(issuer_id, critical=False)
            .add_extension(x509.SubjectAlternativeName(alternatives), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return certificate.public_bytes(serialization.Encoding.PEM) + _key_pem(key)


def _builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, expiry: datetime, *, is_authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    constraints = x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - _BACKDATING)
        .not_valid_after(expiry)
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
