"""Reads the manual's Markdown: its code blocks, headings and links."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"

FENCE = re.compile(
    r"^(?:<!-- (?P<note>[^\n]*) -->\n)?```(?P<language>[^\n]*)\n(?P<code>.*?)^```\n", re.M | re.S
)


@dataclass(frozen=True)
class Block:
    """A fenced block of code."""

    place: str
    language: str
    code: str
    note: str
    """The HTML comment on the line above, if any."""
    output: tuple[int, int] | None
    """Where the page shows its output: in a `text` block that follows with nothing between."""


def all_pages() -> list[Path]:
    return [README, *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page: Path) -> Iterator[Block]:
    text = page.read_text()
    for fence in FENCE.finditer(text):
        after = FENCE.match(text, fence.end() + 1)
        line = text.count("\n", 0, fence.start("code"))
        yield Block(
            place=f"{page.relative_to(ROOT)}:{line}",
            language=fence["language"],
            code=fence["code"],
            note=fence["note"] or "",
            output=after.span("code") if after and after["language"] == "text" else None,
        )


def prose(page: Path) -> str:
    return FENCE.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> Iterator[tuple[str, Path, str]]:
    """Each relative link as written, with its file and its anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


def link_problems() -> Iterator[str]:
    for page in all_pages():
        for link, file, anchor in links(page):
            if not file.exists() or (anchor and anchor not in anchors(file)):
                yield f"{page.relative_to(ROOT)}: the link {link} leads nowhere"
    listed = {README, *(file for _, file, _ in links(README))}
    for page in set(all_pages()) - listed:
        yield f"{page.relative_to(ROOT)}: README.md does not link to it"


def doctest_problems() -> Iterator[str]:
    """Finds Rust that no doctest compiles, and other text that rustdoc would take for Rust."""
    manual = (ROOT / "src/manual.rs").read_text()
    for page in all_pages():
        if f'include_str!("../{page.relative_to(ROOT)}")' in manual:
            wrong = [it for it in blocks(page) if not it.language or "ignore" in it.language]
            yield from (f"{it.place}: name its language, and do not ignore it" for it in wrong)
        else:
            rust = [it for it in blocks(page) if it.language.startswith("rust")]
            yield from (f"{it.place}: add the page to src/manual.rs" for it in rust)
