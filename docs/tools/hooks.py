"""What MkDocs needs beyond docs/: the README as its first page, and the tutorials as Markdown."""

import re
from pathlib import Path

from mkdocs.structure.files import File
from nbconvert import MarkdownExporter

ROOT = Path(__file__).parents[2]
OUTSIDE = {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}


def on_files(files, config):
    for page, source in OUTSIDE.items():
        text = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    for path in sorted((ROOT / "docs" / "tutorials").glob("*.ipynb")):
        resources = {"output_files_dir": f"{path.stem}_pictures"}
        text, written = MarkdownExporter().from_filename(str(path), resources)
        files.append(File.generated(config, f"tutorials/{path.stem}.md", content=text))
        for name, picture in written["outputs"].items():
            files.append(File.generated(config, f"tutorials/{name}", content=picture))
    return files


def on_page_markdown(markdown, **_):
    return re.sub(r"\.ipynb(?=[)#])", ".md", markdown)
