"""Editing the user's patch file as text. PyYAML judges what the result means."""

import pytest
import yaml

import turnlog
from turnlog.adapters.deepseek import patch

OURS = patch.rows("/a b/pythön")
FILES = {
    "none": "",
    "comments": "# Mine.\n",
    "as the harness writes one": "# Your patch layer.\n[]\n",
    "empty, with a comment": "---\n[ ]  # Nothing yet.",
    "rows": "# Mine.\n- id: a\n  config:\n    text: |\n      [\n      ---\n- id: b\n",
    "no last line feed": "- id: a",
    "indented": "---\n  - id: a\n    disabled: true\n",
    "from Windows": "\ufeff# Mine.\r\n- id: a\r\n",
    "JSON": '[{"id": "a"}]',
    "JSON on lines": '[\n  {"id": "a"}\n]\n',
    "empty JSON on lines": "[\n]\n",
}


@pytest.mark.parametrize("text", FILES.values(), ids=FILES)
def test_rows_are_added_once_and_removed_without_a_trace(text):
    patched = patch.with_our_rows(text, "/a b/pythön")
    own = yaml.safe_load(text) or []
    assert yaml.safe_load(patched) in (own + OURS, OURS + own)
    assert patch.has_our_rows(patched) and not patch.has_our_rows(text)
    assert patch.with_our_rows(patched, "/a b/pythön") == patched
    assert patch.without_our_rows(patched) == text
    assert ("\r\n" in text) == ("\n" not in patched.replace("\r\n", ""))


@pytest.mark.parametrize("text", ["", "[]\n", "- id: a", "- id: a\n"])
def test_rows_that_the_user_adds_meanwhile_stay(text):
    edited = patch.with_our_rows(text, "python") + "- id: later\n"
    assert yaml.safe_load(patch.without_our_rows(edited)) == [*(yaml.safe_load(text) or []), {"id": "later"}]


@pytest.mark.parametrize("text", ["id: a\n", "{}", "-1", "- id: a\n---\n- id: b\n", "- id: a\n...\n"])
def test_what_is_not_one_list_is_refused(text):
    with pytest.raises(turnlog.ConfigError, match="not one YAML list"):
        patch.with_our_rows(text, "python")
