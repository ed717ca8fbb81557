"""Makes any string fit to be written into XML, HTML or a figure."""

import re

# XML 1.0 and UTF-8 have no way to write most of these. The rest would reorder the text after them.
_ILLEGIBLE = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def legible(text: str) -> str:
    """With control characters and lone surrogates spelled as Python spells them."""
    return _ILLEGIBLE.sub(lambda found: ascii(found[0])[1:-1], text)
