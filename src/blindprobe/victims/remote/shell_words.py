"""Split a command into words as bash does, without executing anything.

Each word is returned in the syntax of option values: a variable that the shell would expand becomes `${NAME}`, and a
literal `$` is escaped.
"""

import os
import re

from blindprobe.errors import UsageError
from blindprobe.victims.remote.secrets import escape_variables

_WORD_PART = re.compile(
    r"""\$'(?P<ansi_c>(?:[^'\\]|\\.)*+)'|'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\.)*+)"|\\(?P<escaped>.)"""
    r"""|(?P<bare>(?:[^\s'"\\|;$]|\$(?!'))++)""",
    re.S,
)
_WHITESPACE = re.compile(r"\s*")
_END_OF_COMMAND = re.compile(r"[|;#]|&&|\d?>|\\?\Z")
_EXPANSION = re.compile(r"""\\(?P<escaped>[$`"\\])|\$\{(?P<braced>\w+)\}|\$(?P<name>\w+)|(?P<command>\$\(|`)""")
_ANSI_C_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{1,4}|U000[0-9a-fA-F]{5}|[0-7]{1,3}|.)", re.S)
_CONTROL_CHARACTERS = dict(zip("abeEfnrtv\\'\"?", "\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))
# A private-use character that encloses a variable's name until the word has been assembled.
_VARIABLE_DELIMITER = "\ue001"


def split_words(command: str) -> list[str]:
    """Return the words up to a pipe, a redirection or the next command. A line of options continues the command."""
    words: list[str] = []
    offset = 0
    while whitespace := _WHITESPACE.match(command, offset):
        offset = whitespace.end()
        is_next_command = "\n" in whitespace[0] and not command.startswith(("-", "http", "'http", '"http'), offset)
        if is_next_command or _END_OF_COMMAND.match(command, offset):
            break
        parts = []
        while part := _WORD_PART.match(command, offset):
            parts.append(_decode_part(part))
            offset = part.end()
        if command.startswith(("'", '"', "$'"), offset):
            raise UsageError("the curl example has an unterminated quote")
        words.append(_format_word("".join(parts)))
    return words


def expand_here_document(text: str, *, is_quoted: bool) -> str:
    """Return the `text` of a here-document, which is literal if its delimiter `is_quoted`."""
    return _format_word(text if is_quoted else _mark_variables(text, escapable_characters="$`\\"))


def convert_cmd_to_bash(command: str) -> str:
    """Undo the caret escapes of a browser's "Copy as cURL (cmd)". cmd gives `$` and backticks no meaning."""
    command = re.sub(r"\^\r?\n(\r?\n)?|\^(.)", lambda match: match[2] or ("\n" if match[1] else " "), command)
    return re.sub(r"[$`]", r"\\\g<0>", command)


def _decode_part(part: re.Match[str]) -> str:
    kind = str(part.lastgroup)
    if kind == "ansi_c":
        return _decode_ansi_c(part[kind])
    if kind in ("double", "bare"):
        return _mark_variables(part[kind], escapable_characters='$`"\\')
    return part[kind]


def _mark_variables(text: str, escapable_characters: str) -> str:
    def replace_expansion(match: re.Match[str]) -> str:
        if match["command"]:
            raise UsageError(
                'the curl example has a command substitution, which is never executed; replace it with "${NAME}"'
            )
        if match["escaped"]:
            return match["escaped"] if match["escaped"] in escapable_characters else match[0]
        name = match["braced"] or match["name"]
        # $name stays literal if the variable is unset and not upper case, because it may be part of a password.
        is_variable = match["braced"] or name in os.environ or re.fullmatch(r"[A-Z_][A-Z0-9_]+", name)
        return f"{_VARIABLE_DELIMITER}{name}{_VARIABLE_DELIMITER}" if is_variable else match[0]

    return _EXPANSION.sub(replace_expansion, text)


def _decode_ansi_c(text: str) -> str:
    """Decode the content of $'...'. Its octal and hexadecimal escapes are bytes, which are decoded as UTF-8."""

    def decode_escape(match: re.Match[str]) -> str:
        code = match[1]
        if code[0] in "uU" and code[1:]:
            return chr(int(code[1:], 16)).encode(errors="replace").decode()
        if code[0] == "x" and code[1:]:
            return bytes([int(code[1:], 16)]).decode(errors="surrogateescape")
        if code[0] in "01234567":
            return bytes([int(code, 8) % 256]).decode(errors="surrogateescape")
        return _CONTROL_CHARACTERS.get(code, match[0])

    decoded_text = _ANSI_C_ESCAPE.sub(decode_escape, text)
    return decoded_text.encode(errors="surrogateescape").decode(errors="replace")


def _format_word(word: str) -> str:
    pieces = word.split(_VARIABLE_DELIMITER)
    return "".join(f"${{{piece}}}" if index % 2 else escape_variables(piece) for index, piece in enumerate(pieces))
