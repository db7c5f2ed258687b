"""Numbers from text fields, with a decimal point or a decimal comma."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING_TEXT = [
    "",
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "<NA>",
    "NaN",
    "nan",
    "NULL",
    "null",
    "\\N",
    "?",
    ".",
]
# Among numbers, any case matches. Among text, "Na" and "None" are plausible categories.
MISSING_NUMBERS = [*map(str.lower, MISSING_TEXT), "-nan", "none"]
DECIMAL_MARKS = {"point": ".", "comma": ","}
GROUPING_SPACES = " \u00a0\u2009\u202f'’"
PLAIN_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
ANY_NUMBER = rf"[-+−]?[.,]?\d+([.,{GROUPING_SPACES}]\d+)*\.?([eE][-+]?\d+)?"
AMBIGUOUS_NUMBER = r"^[-+−]?[1-9]\d{0,2}[.,]\d{3}$"  # 1,234 is about one, or about a thousand
# Also matches quantities such as $5, 5% and 5 kg: they are invalid numbers, not categories.
QUANTITY = rf"^([-(<>]?[$€£¥]? ?{ANY_NUMBER}(\pZ?[-%$€£)]|\pZ\pL{{1,3}})?|[-+]?inf|true|false)$"


def is_mostly_numeric(fields: pa.Array) -> bool | None:
    """Return whether half of the values, or of the distinct values, are numbers; None if empty."""
    with suppress(pa.ArrowInvalid):
        if np.isfinite(fields.cast(pa.float64()).to_numpy(zero_copy_only=False)).any():
            return True  # fast path
    values, counts = _mask_missing(fields).drop_null().value_counts().flatten()
    is_numeric = _match(values, QUANTITY)
    if not len(values):
        return None
    return bool(max(is_numeric.mean(), np.average(is_numeric, weights=counts)) >= 0.5)


class NumberParser:
    """Parses the numbers of one file, which all have the same decimal mark.

    Unless ``decimal`` is "point" or "comma", the first unambiguous number sets the mark. The
    other mark is accepted as a thousands separator only when ``decimal`` is given.
    """

    def __init__(self, decimal: str | None, separator: str) -> None:
        self._mark = DECIMAL_MARKS.get(decimal or "")
        self._is_mark_explicit = decimal is not None
        self._separator = separator

    def parse(self, fields: pa.Array) -> np.ndarray:
        """Return ``fields`` as float64: NaN where missing, and infinity where invalid."""
        self._mark = self._mark or self._detect_mark(fields)
        try:
            numbers = self._replace_mark(fields).cast(pa.float64())
        except pa.ArrowInvalid:
            numbers = self._normalize_numbers(fields).cast(pa.float64())
        return numbers.to_numpy(zero_copy_only=False)

    def describe_error(self, field: str) -> str:
        """Return the cause and remedy for a ``field`` that ``parse`` returned as infinity."""
        name, other_mark = ("comma", ".") if self._mark == "," else ("point", ",")
        if self._mark is None and re.match(AMBIGUOUS_NUMBER, field):
            return (
                f"{field!r} could hold a decimal mark or a thousands separator. Name the file's "
                "decimal mark with --decimal point or --decimal comma."
            )
        if other_mark in field and re.fullmatch(ANY_NUMBER, field):
            remedy = f"If {other_mark!r} separates thousands, pass --decimal {name}."
            return f"{field!r} is not a number with a decimal {name}, like the others. " + (
                "Correct it." if self._is_mark_explicit else remedy
            )
        if re.match(PLAIN_NUMBER, field) or field.lower().lstrip("+-") in ("inf", "infinity"):
            return "the value is infinite. Leave it empty if it is missing."
        return (
            f"{field[:60]!r} is not a finite number. Correct it, or leave it empty if it is "
            "missing. Otherwise pass the column to --ignore or, in training, to --categorical."
        )

    def _detect_mark(self, fields: pa.Array) -> str | None:
        marked = fields.filter(pc.match_substring_regex(fields, "[.,]"))
        numbers = marked.filter(_match(marked, f"^{ANY_NUMBER}$"))
        is_ambiguous = _match(numbers, AMBIGUOUS_NUMBER)
        has_one_mark = _match(numbers, r"^[^.,]*[.,][^.,]*$")
        if (is_decisive := has_one_mark & ~is_ambiguous).any():
            return "," if "," in numbers[is_decisive.argmax()].as_py() else "."
        if not len(numbers):
            return None
        first = numbers[0].as_py()
        if is_ambiguous[0] and ("," in first or self._separator != ","):
            return None
        return "," if 0 <= first.rfind(".") < first.rfind(",") else "."

    def _replace_mark(self, fields: pa.Array) -> pa.Array:
        """Write the decimal mark as a point, and make any other point unparsable."""
        if self._mark != ".":
            fields = pc.replace_substring(fields, ".", "_")
        return pc.replace_substring(fields, ",", ".") if self._mark == "," else fields

    def _normalize_numbers(self, fields: pa.Array) -> pa.Array:
        """Rewrite each field as a plain number, as null if missing, or as "inf" if invalid."""
        text = _mask_missing(fields)
        plain = self._replace_mark(text)
        is_irregular = pc.invert(pc.match_substring_regex(plain, PLAIN_NUMBER)).fill_null(False)
        mark = self._mark or "."
        other_mark = {".": ",", ",": "."}[mark] if self._is_mark_explicit else ""
        grouping = f"[{GROUPING_SPACES}{other_mark}]"
        text = pc.replace_substring(text.filter(is_irregular), "−", "-")
        is_grouped = _match(text, rf"^[-+]?[1-9]\d{{0,2}}({grouping}\d{{3}})+([{mark}]\d*)?$")
        text = pc.if_else(is_grouped, pc.replace_substring_regex(text, grouping, ""), text)
        for word, digit in (("true", "1"), ("false", "0")):
            text = pc.if_else(pc.equal(text, word), digit, text)
        text = self._replace_mark(text)
        text = pc.if_else(_match(text, PLAIN_NUMBER), text, "inf")
        return pc.replace_with_mask(plain, is_irregular, text)


def _mask_missing(fields: pa.Array) -> pa.Array:
    """Return ``fields`` in lower case, with null for each missing value."""
    text = pc.ascii_lower(pc.utf8_trim_whitespace(fields))
    return pc.if_else(pc.is_in(text, pa.array(MISSING_NUMBERS)), None, text)


def _match(fields: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(fields, pattern).to_numpy(zero_copy_only=False)
