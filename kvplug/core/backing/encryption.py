"""Encrypts a tier's chunks with AES-256-GCM. docs/format.md specifies how."""

import hmac
import secrets
from collections.abc import Mapping

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from kvplug.core.envelope import (
    AUTHENTICATED,
    KEY_ID_BYTES,
    NONCE_BYTES,
    DamagedError,
    Encrypted,
    Header,
    WrongKeyError,
    write_header,
)
from kvplug.core.tiers import Buffers

_IV_BYTES = 12


class Encryption:
    def __init__(self, keys_by_variable: Mapping[str, bytes]) -> None:
        """The first encryption key encrypts, and all of them decrypt."""
        self._variables = ", ".join(keys_by_variable)
        self._keys = {_derive(key, b"kvplug key id")[:KEY_ID_BYTES]: key for key in keys_by_variable.values()}
        self.current_key_id = next(iter(self._keys))

    def encrypt(self, header: memoryview, key: bytes, fields: Header, payload: Buffers, into: memoryview) -> None:
        """Fills `header`, and encrypts `payload` into `into`, which has the same length."""
        encrypted = Encrypted(self.current_key_id, secrets.token_bytes(NONCE_BYTES))
        write_header(header, key, fields._replace(encrypted=encrypted))
        encryptor = self._cipher(encrypted).encryptor()
        encryptor.authenticate_additional_data(header[AUTHENTICATED])
        for piece in payload:
            into = into[encryptor.update_into(piece, into) :]
        encryptor.finalize()
        write_header(header, key, fields._replace(encrypted=encrypted._replace(tag=encryptor.tag)))

    def check(self, found: Header) -> Encrypted:
        """Returns the header's encryption fields.

        Raises unless the chunk was encrypted with one of this tier's keys.
        """
        if found.encrypted is None:
            raise DamagedError("it is not encrypted, and this tier takes only encrypted chunks")
        if found.encrypted.key_id not in self._keys:
            raise WrongKeyError(
                f"it is encrypted with another key than the one in {self._variables}, so such chunks miss; "
                "to keep using them, add their key's variable to `encryption_key_env`"
            )
        return found.encrypted

    def decrypt(self, header: memoryview, found: Header, payload: memoryview, into: Buffers) -> None:
        """Decrypts `payload` into `into`, and authenticates it and the header. If this raises, `into` holds junk."""
        encrypted = self.check(found)
        decryptor = self._cipher(encrypted).decryptor()
        decryptor.authenticate_additional_data(header[AUTHENTICATED])
        for piece in into:
            payload = payload[decryptor.update_into(payload[: len(piece)], piece) :]
        try:
            decryptor.finalize_with_tag(encrypted.tag)
        except InvalidTag:
            raise DamagedError("it was changed after it was encrypted") from None

    def _cipher(self, encrypted: Encrypted) -> Cipher[modes.GCM]:
        """Each chunk has an AES key of its own, since under one key random IVs are safe for only 2**32 chunks."""
        own_key = _derive(self._keys[encrypted.key_id], b"kvplug chunk key" + encrypted.nonce)
        return Cipher(algorithms.AES(own_key), modes.GCM(encrypted.nonce[:_IV_BYTES]))


def _derive(key: bytes, purpose: bytes) -> bytes:
    return hmac.digest(key, purpose, "sha256")
