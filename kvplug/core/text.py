"""Makes names safe to show. They come from engines and files, so they may contain any character."""


def printable(text: str) -> str:
    """Replaces control and other unprintable characters with escapes, for a terminal, a log or a metric's label."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
