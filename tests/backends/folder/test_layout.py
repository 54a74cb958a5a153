import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnlog.backends.folder import layout
from turnlog.backends.folder.layout import Generation


@pytest.mark.parametrize(
    ("session_id", "name"),
    [
        ("A-z_0.9", "A-z_0.9"),
        ("a b/é😀", "a~0020b~002F~00E9~D83D~DE00"),
        (".", "~002E"),
        ("..", "~002E~002E"),
        ("...", "..."),
        ("~0020", "~007E0020"),
        ("\ud83d\0", "~D83D~0000"),
    ],
    ids=ascii,
)
def test_an_id_is_escaped_by_utf_16_units(session_id, name):
    assert (layout.escape_id(session_id), layout.unescape_id(name)) == (name, session_id)


@pytest.mark.slow
@given(st.text(min_size=1) | st.text("~.0245AEF/ ", min_size=1))
def test_ids_and_folder_names_find_each_other(text):
    assert layout.unescape_id(layout.escape_id(text)) == text
    assert all(layout.is_plain_name(name) and layout.unescape_id(name) == text for name in layout.folder_names(text))
    assert not layout.is_plain_name(text) or text in layout.folder_names(layout.unescape_id(text))


@pytest.mark.parametrize(
    ("cwd", "key"),
    [
        (None, "_no-cwd"),
        ("/home/user/project", "--home-user-project--"),
        ("/", "--root--"),
        ("/--x", "--x--"),
        ("/a//b-/:c d\\", "--a-b--c~0020d---"),
        ("C:\\work", "--C-work--"),
        ("/" + "a" * 249 + " b", "--" + "a" * 249 + "~0--"),
    ],
)
def test_the_project_key(cwd, key):
    assert layout.project_key(cwd) == key


@pytest.mark.parametrize(
    ("name", "generation"),
    [
        ("session.jsonl", Generation(0, False)),
        ("session.jsonl.zstd", Generation(0, True)),
        ("session.v4.jsonl", Generation(4, False)),
        ("session.v9007199254740991.jsonl.zstd", Generation(2**53 - 1, True)),
    ],
)
def test_generation_names(name, generation):
    assert (layout.parse_generation(name), generation.name) == (generation, name)
    backup = layout.backup_name(generation, [name, "session.jsonl.9.bak", "session.jsonl.10.bak"])
    assert (backup, layout.parse_generation(backup), layout.generation_of(backup)) == (
        f"{name}.11.bak",
        None,
        generation,
    )


@pytest.mark.parametrize("version", ["0", "05", "", "٤", "9007199254740992", "4.jsonl.bak", "4\n"])
def test_near_misses_are_no_generation_names(version):
    assert layout.parse_generation(f"session.v{version}.jsonl") is None
