"""Names come from engines and files, so they may hold anything."""


def printable(text: str) -> str:
    """For a terminal, a log or a label: control characters and their like become escapes such as `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
