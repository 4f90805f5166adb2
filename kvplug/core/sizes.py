"""Numbers of bytes, as people write and read them."""

import re
from fractions import Fraction

from kvplug.core.errors import shown

_MAX_DIGITS = 30
_PREFIXES = "KMGTP"
_SIZE = re.compile(r"(\d+(?:_\d+)*(?:\.\d*)?|\.\d+)\s*(?:([kmgtp])(i)?)?(?:b|bytes?)?", re.IGNORECASE)


class Size(int):
    """The type of a plugin option that counts bytes. `5GB` and `5G` are 5 * 1000**3, `5GiB` and `5Gi` 5 * 1024**3."""

    @classmethod
    def parse(cls, value: object) -> "Size":
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, int) and abs(value) >= 10**_MAX_DIGITS:
            raise ValueError(f"a size may have at most {_MAX_DIGITS} digits")
        match = _SIZE.fullmatch(str(value).strip()) if isinstance(value, str | int) else None
        if match is None or ("." in match[1] and not match[2]):
            raise ValueError(f"{shown(value)} is not a size; write it like '512MiB', '1.5GiB' or '5GB'")
        number, prefix, binary = match.groups()
        if len(number.partition(".")[0].replace("_", "")) > _MAX_DIGITS:
            raise ValueError(f"a size may have at most {_MAX_DIGITS} digits")
        power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
        return cls(Fraction(number.replace("_", "")) * (1024 if binary else 1000) ** power)


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.4g} {_PREFIXES[power - 1]}iB" if power else f"{size} bytes"
