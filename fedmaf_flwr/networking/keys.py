"""The hub's X.509 certificates and the sites' ECDSA keys."""

import base64
import hashlib
import ipaddress
import ssl
import tempfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedmaf_flwr.errors import InputError

CA_VALIDITY_DAYS = 3650
HUB_VALIDITY_DAYS = 397
PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey
_CA_NAME = "FedMAF hub authority"
_KEY_USAGES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
    *("key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


def generate_key() -> PrivateKey:
    """Return a new P-384 key, the type that Flower authenticates nodes with."""
    return ec.generate_private_key(ec.SECP384R1())


def format_private_key(key: PrivateKey) -> str:
    """Return `key` as unencrypted PKCS #8 PEM."""
    return key.private_bytes(
        Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()


def format_public_key(key: PublicKey) -> str:
    """Return `key` in OpenSSH format."""
    return key.public_bytes(Encoding.OpenSSH, serialization.PublicFormat.OpenSSH).decode()


def read_private_key(path: Path) -> PrivateKey:
    """Read the PEM key at `path`."""
    with suppress(OSError, TypeError, ValueError):
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        if isinstance(key, PrivateKey):
            return key
    raise InputError(f"The private key '{path}' is missing or damaged. Restore it from a backup.")


def parse_public_key(text: str, source: Path) -> tuple[PublicKey, str]:
    """Return the OpenSSH key in `text` and the site name after it. Errors name `source`."""
    if "PRIVATE KEY" in text:
        raise InputError(
            f"'{source}' is a private key, which must never leave its site. "
            "Have the site create a new key with `fedmaf site init`, and send its site.pub."
        )
    fields = text.split()
    with suppress(ValueError, UnsupportedAlgorithm):
        key = serialization.load_ssh_public_key(" ".join(fields[:2]).encode())
        if isinstance(key, PublicKey):
            return key, " ".join(fields[2:])
    raise InputError(f"'{source}' is not a site's public key. Ask the site for its site.pub.")


def compute_key_fingerprint(key: PublicKey) -> str:
    """Return the fingerprint of `key` as `ssh-keygen -l` prints it."""
    return _format_fingerprint(base64.b64decode(format_public_key(key).split()[1]))


def compute_ca_fingerprint(ca_pem: str) -> str:
    """Return the SHA-256 fingerprint of the certificates in `ca_pem`."""
    chain = x509.load_pem_x509_certificates(ca_pem.encode())
    return _format_fingerprint(b"".join(link.public_bytes(Encoding.DER) for link in chain))


def _format_fingerprint(content: bytes) -> str:
    return "SHA256:" + base64.b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def extract_certificates(pem: str, source: Path) -> str:
    """Return the certificates in `pem` without any private key. Errors name `source`."""
    try:
        chain = x509.load_pem_x509_certificates(pem.encode())
    except ValueError:
        raise InputError(f"'{source}' contains no certificate. Give it in PEM format.") from None
    return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in chain)


def get_expiry_time(pem: str) -> datetime:
    """Return when the first certificate in `pem` expires."""
    return x509.load_pem_x509_certificates(pem.encode())[0].not_valid_after_utc


def create_ca_certificate(ca_key: PrivateKey) -> str:
    """Return a CA certificate, self-signed with `ca_key`, as PEM."""
    builder = _create_builder(
        _CA_NAME, ca_key, ca_key, CA_VALIDITY_DAYS, ("key_cert_sign", "crl_sign")
    ).add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return _sign_certificate(builder, ca_key)


def create_identity(host: str, ca_key: PrivateKey, validity_days: int = HUB_VALIDITY_DAYS) -> str:
    """Return a certificate for `host`, signed with `ca_key`, followed by its new private key.

    The certificate expires after `validity_days`.
    """
    name: x509.GeneralName
    try:
        name = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host)
    key = generate_key()
    builder = (
        _create_builder("FedMAF hub", key, ca_key, validity_days, ("digital_signature",))
        .add_extension(x509.SubjectAlternativeName([name]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    return _sign_certificate(builder, ca_key) + format_private_key(key)


def _create_builder(
    subject: str, key: PrivateKey, ca_key: PrivateKey, validity_days: int, usages: tuple[str, ...]
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    key_usage = x509.KeyUsage(**{usage: usage in usages for usage in _KEY_USAGES})
    return (
        x509.CertificateBuilder()
        .subject_name(_build_name(subject))
        .issuer_name(_build_name(_CA_NAME))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))  # Tolerates clock skew at a site.
        .not_valid_after(now + timedelta(days=validity_days))
        .add_extension(key_usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False
        )
    )


def _build_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


def _sign_certificate(builder: x509.CertificateBuilder, ca_key: PrivateKey) -> str:
    return builder.sign(ca_key, hashes.SHA384()).public_bytes(Encoding.PEM).decode()


def create_client_context(ca_pem: str) -> ssl.SSLContext:
    """Return a TLS context that trusts `ca_pem` and none of the system's CAs."""
    context = ssl.create_default_context(cadata=ca_pem)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The CA may be an intermediate.
    return context


def verify_identity(identity_pem: str, ca_pem: str, host: str, private_directory: Path) -> None:
    """Check with an in-memory TLS handshake that sites would accept `identity_pem` for `host`.

    `ca_pem` is what the sites trust. The key is written briefly to `private_directory`.
    """
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=private_directory) as file:
            print(identity_pem, file=file, flush=True)
            server_context.load_cert_chain(file.name, password="")
        client = create_client_context(ca_pem).wrap_bio(to_client, to_server, server_hostname=host)
        server = server_context.wrap_bio(to_server, to_client, server_side=True)
        for endpoint in (client, server) * 3:
            with suppress(ssl.SSLWantReadError):
                endpoint.do_handshake()
    except ssl.SSLCertVerificationError as error:
        raise InputError(
            f"Sites would refuse the certificate for {host}: {error.verify_message.rstrip('.')}. "
            "Give a valid certificate to `fedmaf hub init` or `fedmaf hub renew`."
        ) from None
    except ssl.SSLError:
        raise InputError(
            "The certificate and the key are not a pair. Give both as PEM, with no passphrase."
        ) from None
