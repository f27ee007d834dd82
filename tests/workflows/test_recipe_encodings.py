import pytest

from rnnhub import RnnhubError
from rnnhub.workflows.recipes import read_recipe

RECIPE = "task: tagging\r\ncard:\r\n  summary: Café\r\n"


def test_read_recipe_decodes_utf16(tmp_path):
    """Windows PowerShell redirects `rnnhub recipes NAME` to a file in this encoding."""
    (path := tmp_path / "recipe.yaml").write_bytes(RECIPE.encode("utf-16"))
    assert read_recipe(path) == {"task": "tagging", "card": {"summary": "Café"}}


def test_read_recipe_rejects_latin1(tmp_path):
    (path := tmp_path / "recipe.yaml").write_bytes(RECIPE.encode("latin-1"))
    with pytest.raises(RnnhubError, match=r"recipe.yaml is not valid UTF-8 YAML: .* at offset 36"):
        read_recipe(path)
