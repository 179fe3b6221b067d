"""Escape arbitrary Unicode text as ASCII that pdflatex compiles without additional packages."""

import re
import unicodedata

_MATH_SYMBOL_NAMES = {
    "±": "pm", "÷": "div", "·": "cdot", "≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "∞": "infty",
    "↑": "uparrow", "↓": "downarrow", "→": "rightarrow", "←": "leftarrow", "↔": "leftrightarrow", "†": "dagger",
    "∈": "in", "∇": "nabla", "∂": "partial", "√": "surd", "∑": "Sigma", "∆": "Delta", "ς": "varsigma",
    "\N{MULTIPLICATION SIGN}": "times",
}  # fmt: skip
# The Greek letters in code point order. A hyphen is a placeholder for an unassigned or separately mapped code point.
_GREEK_LOWERCASE = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi - pi rho - sigma tau upsilon phi chi psi "
    "omega"
)
_GREEK_UPPERCASE = r"A B \Gamma \Delta E Z H \Theta I K \Lambda M N \Xi O \Pi P - \Sigma T \Upsilon \Phi X \Psi \Omega"
_MATH_COMMANDS = (
    {chr(0x3B1 + index): f"\\{name}" for index, name in enumerate(_GREEK_LOWERCASE.split())}
    | {chr(0x391 + index): rf"\mathrm{{{name}}}" for index, name in enumerate(_GREEK_UPPERCASE.split())}
    | {symbol: f"\\{name}" for symbol, name in _MATH_SYMBOL_NAMES.items()}
    | {char: char for char in "<>|"}
    | {"\N{GREEK SMALL LETTER OMICRON}": "o", "\N{MINUS SIGN}": "-", "°": r"^\circ", "²": "^2", "³": "^3"}
)
_REPLACEMENTS = (
    {char: f"${command}$" for char, command in _MATH_COMMANDS.items()}
    | {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*`"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': "''"}
    | {"\N{EN DASH}": "--", "\N{EM DASH}": "---", "\N{RIGHT SINGLE QUOTATION MARK}": "'", "“": "``", "”": "''"}
    | {"ß": r"\ss{}", "ø": r"\o{}", "Ø": r"\O{}", "æ": r"\ae{}", "ł": r"\l{}"}
)
_COMBINING_ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENT_COMMANDS = dict(zip(_COMBINING_ACCENTS, "`'^~=u.\"rHvc"))


def escape_latex(text: str) -> str:
    """Collapse whitespace and escape ``text``. A character that LaTeX's default fonts lack becomes ``[U+XXXX]``."""
    normalized = unicodedata.normalize("NFC", " ".join(text.split()))
    pieces = re.split(r"(?<=-)(?=-)", normalized)  # separate adjacent hyphens, which would form a dash ligature
    return "{}".join("".join(map(_escape_character, piece)) for piece in pieces)


def _escape_character(char: str) -> str:
    if char in _REPLACEMENTS:
        return _REPLACEMENTS[char]
    if " " <= char <= "~":
        return char
    decomposed = unicodedata.normalize("NFKD", char)
    if decomposed == char:
        return f"{{[}}U+{ord(char):04X}{{]}}"
    letter, accent = decomposed[0], decomposed[1:]
    if letter.isascii() and letter.isalpha() and accent in _ACCENT_COMMANDS:
        return f"\\{_ACCENT_COMMANDS[accent]}{{{letter}}}"
    return "".join(map(_escape_character, decomposed))
