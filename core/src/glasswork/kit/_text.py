"""Users' text in plots."""


def shorten(text: str, most: int = 32) -> str:
    """Cut a long name in the middle, since names that begin alike often differ at the end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[most // 2 + 1 - most :]}"
