r"""`\n` and `\t` in typed text, where a LaTeX command such as `\times` looks just the same."""

import re

from prefixscore._errors import UsageError

_AFTER_N = (
    r"abla|atural|e(?![.):])|earrow|eg|eg(?:med|thick|thin)space|eqq?|ew(?:command|line|page)"
    r"|ewenvironment|ewtheorem|exists|cong|[gl]eqq?|[gl]eqslant|gtr|less|i(?![.):])|icefrac|mid"
    r"|oindent|olimits|onumber|orm|ormalsize|ot|otag|otin|parallel|prec|preceq|succ|succeq|sim"
    r"|su[bp]set(?:eqq?)?|[Ll]eft(?:right)?arrow|[Rr]ightarrow|triangle[a-z]+|u|um|[vV][dD]ash"
    r"|warrow"
)
_AFTER_T = (
    r"ag|anh?|au|binom|ext[a-z]*|frac|herefore|heta|hi(?:ck|n)(?:approx|sim|space)|ilde|imes|iny"
    r"|o|op|oprule|r|riangle[a-z]*|t|woheadleftarrow|woheadrightarrow"
)
_COMMAND = re.compile(rf"\\(?:n(?:{_AFTER_N})|t(?:{_AFTER_T}))(?![A-Za-z])")
_DOUBLED = re.compile(r"\\\\[nt]")


def expand_escapes(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


def read_typed(flag: str, text: str) -> str:
    """A flag's text with its newlines and tabs. It is refused if one may be meant as it stands."""
    if found := _COMMAND.search(text) or _DOUBLED.search(text):
        escape = re.findall(r"\\[nt]", found[0])[0]
        meaning = "a newline" if escape == "\\n" else "a tab"
        raise UsageError(
            f"{flag} has {found[0]}, whose {escape} would be read as {meaning}. --template-file "
            "and --candidates-file take text as it is written, and so does Python"
        )
    return expand_escapes(text)


def quoted(text: str) -> str:
    r"""As `repr`, but a tab before "imes" is `\x09imes`, so that it cannot pass for LaTeX."""

    def unmistakable(found: re.Match[str]) -> str:
        return {"\\n": "\\x0a", "\\t": "\\x09"}.get(found[0][:2], found[0][:2]) + found[0][2:]

    return re.sub(rf"\\\\|{_COMMAND.pattern}", unmistakable, repr(text))
