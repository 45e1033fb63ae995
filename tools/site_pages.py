"""A hook for MkDocs, which lays the site out as the repository is, so that one link works in both.

The site holds the README and every file that its links lead to. The README's tables of pages are its menu.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parent.parent
HOME, API = "README.md", "docs/api/README.md"
ROW = re.compile(r"(?m)^\| \[(.+?)\]\((\S+\.md)\)")


def linked_from(page: str, found: set[str]) -> set[str]:
    found.add(page)
    if page.endswith(".md"):
        for link in re.findall(r"\]\((?!\w+:)([^)#]+)", (ROOT / page).read_text(encoding="utf-8")):
            target = posixpath.normpath(posixpath.join(posixpath.dirname(page), link))
            if target not in found and (ROOT / target).is_file():
                linked_from(target, found)
    return found


def listed_in(rows: str) -> list[dict[str, str | list[str]]]:
    packages = [f"docs/api/{path}" for _, path in ROW.findall((ROOT / API).read_text(encoding="utf-8"))]
    return [{title: [API, *packages] if path == API else path} for title, path in ROW.findall(rows)]


def on_config(config: MkDocsConfig) -> None:
    tables = re.findall(r"(?m)^\| (\w+) \|.*\n\|-.*\n((?:\| \[.*\n)+)", (ROOT / HOME).read_text(encoding="utf-8"))
    config.nav = [{"Home": HOME}, *({title: listed_in(rows)} for title, rows in tables)]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    theme = [file for file in files if file.src_dir != config.docs_dir]
    pages = [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in linked_from(HOME, set())]
    return Files([*theme, *pages])
