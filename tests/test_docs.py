"""The manual's examples run, its links resolve, and its settings reference matches the code."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import Field

from docs import generate_settings
from rnnhub.utils.settings import Settings
from tests.helpers import run_cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# Other tests run these pages' examples, which need an installed wheel, a mock Hub or a server.
TESTED_ELSEWHERE = {"README", "models", "deployment"}
EXAMPLE_PAGES = [
    page
    for page in PAGES
    if page.stem not in TESTED_ELSEWHERE and re.search("```python|```sh[^`]*\nrnnhub ", page.read_text("utf-8"))
]


@pytest.mark.slow
@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.stem)
def test_page_examples_run(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    assert blocks
    for language, code in blocks:
        if language == "python" and "@register_cell" not in code:  # tests/nn/test_cells.py checks those cells' values
            exec(code, {})
        elif language == "yaml":
            Path("recipe.yaml").write_text(code, "utf-8")
        for command in re.findall("^rnnhub (.*)", code, re.MULTILINE) if language == "sh" else ():
            result = run_cli(*shlex.split(command, comments=True))
            assert result.status == 0, result.err


def test_links_resolve():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"


def test_settings_page_is_current():
    page = generate_settings.PAGE_PATH.read_text("utf-8")
    assert page == generate_settings.render_page(), "Run `python -m docs.generate_settings`."


def test_settings_fields_have_descriptions():
    missing = {
        f"{settings_class.__name__}.{name}"
        for classes in generate_settings.collect_sections().values()
        for settings_class in classes.values()
        for name, field in generate_settings.get_public_fields(settings_class).items()
        if not field.description
    }
    assert not missing


def test_settings_named_in_pages_exist():
    sections = generate_settings.collect_sections()
    sections["decoding"] = sections["Prediction options"]
    text = "".join(page.read_text("utf-8") for page in PAGES if page.stem not in ("architecture", "CONTRIBUTING"))
    named = set(re.findall(r"[` ](model|data|optim|distill|card|decoding)\.([a-z_]+)[`=]", text))
    existing = {
        (title.split()[0], name)
        for title, classes in sections.items()
        for settings_class in classes.values()
        for name in settings_class.model_fields
    }
    assert named - existing == {("data", "source"), ("model", "safetensors"), ("model", "onnx")}  # not fields


def test_render_section_lists_shared_fields_once():
    class Base(Settings):
        size: int = Field(8, description="Width.")

    class Pooled(Base):
        size: int = Field(4, description="Width.")
        beams: Annotated[int, Field(ge=1, le=1024)] | None = Field(None, description="Beams.")
        pooling: Literal["max", "mean"] | None = Field(None, description="Reduction.")

    assert list(generate_settings.render_section({"a": Base, "b": Base, "c": Pooled})) == [
        "### All tasks",
        "- `size` (`8`; c: `4`): Width.",
        "### c",
        "- `beams` (`null`): Beams. Range: 1 to 1,024.\n- `pooling` (`null`): Reduction. Choices: `max`, `mean`.",
    ]
