"""`Table`, which renders as Markdown or LaTeX with every cell escaped."""

import math
import re
from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from amgcn.methods import CLUSTERING_METHODS, LINK_METHODS, METHODS
from amgcn.methods.registry import get_task_class
from amgcn.runtime.terminal import escape_controls
from amgcn.training.edits import digest_edits, format_model_name

SIGNIFICANCE_MARK = "†"
LATEX_ESCAPES = {character: f"\\{character}" for character in "_%&#${}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "²": r"$^2$",
    SIGNIFICANCE_MARK: r"$^\dagger$",
    # At the start of a row, these two would be parsed as options of the preceding line break.
    "[": "{[}",
    "*": "{*}",
}
# The characters that pdfLaTeX cannot typeset by default: all but ASCII and most Latin-1 letters.
NON_LATIN_CHARACTER = re.compile(r"[^ -~À-ÿ]|[ÐÞðþ]")
INLINE_MARKUP = re.compile(
    r"""[\\|`*<\[~$&@]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore between letters or digits is not emphasis
    | :(?=\S) | (?<=www)\.        # URLs and emoji""",
    re.VERBOSE | re.IGNORECASE,
)
# The match ends before the punctuation that would begin a heading, quotation, list or rule.
BLOCK_MARKUP = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[#>+=-]))")
MAX_LATEX_ROW_COUNT = 50  # a float cannot span pages
# These lines typeset box 0, scaled down if it is too wide and the document loads graphicx.
LATEX_SCALED_BOX = (
    r"\ifdim\wd0>\linewidth\ifdefined\resizebox",
    r"\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
    r"\usebox0",
)


class Bold(str):
    """The text of a cell that is set in bold."""

    __slots__ = ()


class Table(NamedTuple):
    """A table of plain text, with one cell in each row for each cell of `header`.

    Attributes
    ----------
    caption : str
    header : list of str
    rows : list of list of str
        A cell may be `Bold`.
    fits_page : bool
        Whether LaTeX wraps the header, scales a wide table and divides a long one.
    has_footer : bool
        Whether LaTeX draws a rule above the last row.
    """

    caption: str
    header: list[str]
    rows: list[list[str]]
    fits_page: bool = False
    has_footer: bool = False

    def to_markdown(self) -> str:
        """Return the caption and the table as GitHub-flavoured Markdown."""
        rows = [self.header, ["---"] * len(self.header), *self.rows]
        body = "".join(f"| {' | '.join(map(_format_markdown_cell, row))} |\n" for row in rows)
        caption = BLOCK_MARKUP.sub(r"\1\\", _escape_markdown(self.caption))
        return f"{caption}\n\n{body}"

    def to_latex(self) -> str:
        """Return LaTeX `table*` environments, which require the booktabs package."""
        rows = [" & ".join(map(_format_latex_cell, row)) + r" \\" for row in self.rows]
        if not self.fits_page:
            return self._format_latex_float(self.caption, rows)
        part_size = math.ceil(len(rows) / math.ceil(len(rows) / MAX_LATEX_ROW_COUNT))
        if self.has_footer:
            rows[-1] = rf"\midrule {rows[-1]}"
        return "\n".join(
            self._format_latex_float("Continued." if index else self.caption, part)
            for index, part in enumerate(batched(rows, part_size, strict=False))
        )

    def _format_latex_float(self, caption: str, rows: Sequence[str]) -> str:
        format_header = _wrap_latex_header if self.fits_page else _escape_latex
        alignments = "l" + "r" * (len(self.header) - 1)
        tabular = [
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            " & ".join(map(format_header, self.header)) + r" \\",
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}",
        ]
        if self.fits_page:
            tabular = [r"\smallskip\sbox0{%", *tabular[:-1], r"\end{tabular}}", *LATEX_SCALED_BOX]
        lines = [
            r"\begin{table*}",
            r"\centering\scriptsize",
            rf"\caption{{{_escape_latex(caption)}}}",
            *tabular,
            r"\end{table*}",
        ]
        return "\n".join(lines) + "\n"


def get_model_title(model: str, task: str | None = None) -> str:
    """Return the display name of `model`. A user's class is not imported, so no code runs."""
    is_built_in = model in METHODS | CLUSTERING_METHODS | LINK_METHODS
    title = get_task_class(model, task).title if is_built_in else ""
    return format_model_name(title or model.rpartition(":")[2], digest_edits(model, task))


def _format_markdown_cell(cell: str) -> str:
    text = _escape_markdown(cell)
    return f"**{text}**" if isinstance(cell, Bold) else text


def _format_latex_cell(cell: str) -> str:
    text = _escape_latex(cell.removesuffix(SIGNIFICANCE_MARK))
    if cell.endswith(SIGNIFICANCE_MARK):  # it gets no width, so that a column's digits align
        text += rf"\rlap{{{_escape_latex(SIGNIFICANCE_MARK)}}}"
    return rf"\textbf{{{text}}}" if isinstance(cell, Bold) else text


def _wrap_latex_header(text: str) -> str:
    """Return `text` with a line break after each comma and before each parenthesis."""
    first_line, *other_lines = map(_escape_latex, re.split(r"(?<=,) | (?=\()", text))
    if not other_lines:
        return first_line
    lines = r"\\".join([first_line, *other_lines])
    return rf"\begin{{tabular}}[b]{{@{{}}r@{{}}}}{lines}\end{{tabular}}"


def _escape_markdown(text: str) -> str:
    """Return `text` on one line, with its Markdown syntax escaped."""
    return INLINE_MARKUP.sub(r"\\\g<0>", escape_controls(" ".join(text.split())))


def _escape_latex(text: str) -> str:
    """Return `text` on one line, with its LaTeX syntax escaped and other scripts as U+XXXX."""
    escaped = " ".join(text.split()).translate(str.maketrans(LATEX_ESCAPES))
    return NON_LATIN_CHARACTER.sub(lambda match: f"U+{ord(match[0]):04X}", escaped)
