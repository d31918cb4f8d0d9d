import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from modelyard.core.documents import dotted_fields, overlay, parse_document, read_document, with_fields
from modelyard.core.errors import InputError

names = st.text("abc", min_size=1, max_size=3)
leaves = st.none() | st.integers() | st.text(max_size=8)
blocks = st.dictionaries(names, st.recursive(leaves, lambda inner: st.dictionaries(names, inner, max_size=3)))


@given(blocks)
def test_what_yaml_writes_is_read_back(data):
    assert parse_document(yaml.safe_dump(data), "spec").data == data


@given(st.binary(max_size=60) | st.text(":-[]{}&*!|>'\"#?a1 \n\t", max_size=40))
def test_any_content_is_read_or_refused_by_name(content):
    try:
        outcome = parse_document(content, "spec.yaml").origin
    except InputError as error:
        outcome = str(error)
    assert outcome.startswith("spec.yaml")


@given(blocks)
def test_dotted_names_rebuild_the_document(data):
    assert with_fields({}, dotted_fields(data)) == data


def test_an_overlay_merges_blocks_and_replaces_lists():
    base = {"training": {"epochs": 1, "seed": 2}, "dataset": ["a", "b"]}
    merged = overlay(base, {"training": {"epochs": 5}, "dataset": ["c"]})
    assert merged == {"training": {"epochs": 5, "seed": 2}, "dataset": ["c"]}
    assert base["training"]["epochs"] == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor(tmp_path, encoding):
    (tmp_path / "spec.yaml").write_bytes("name: café\r\n".encode(encoding))
    assert read_document(tmp_path / "spec.yaml").data == {"name": "café"}


def test_an_emoji_as_json_escapes_it():
    assert parse_document('{"a": "\\ud83d\\ude00"}', "spec").data == {"a": "\U0001f600"}


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name: a\nname: b", "line 2: 'name' is given twice"),
        ("name: a\n\ttraining: 1", "line 2: not valid YAML"),
        ("- name", "expected 'field: value' lines"),
        (b"name: caf\xe9", "Save it as UTF-8"),
        pytest.param(ALIAS_BOMB, "Remove its YAML aliases", id="alias bomb"),
        pytest.param(
            ALIAS_BOMB.replace("\n", ", ").join(["? {", "}\n: 1"]), "limited to plain text", id="in a key"
        ),
        pytest.param(f"a: &a {'x' * 9999}\nb: [{'*a, ' * 200}]", "limit of .* 1 MB", id="long aliases"),
        pytest.param(f"a: [{'1,' * 400_000}]", "limit of 20,000 values", id="many values"),
        pytest.param("a: " + "[" * 100_000, "limit of 32 levels", id="deep"),
        pytest.param("a: 1" + ":1" * 999, "limit of 100 digits", id="base 60"),
        ("a: &a [*a]", "limit of 32 levels"),
        ('a: "\\ud83d"', "line 1: .* not a valid text character"),
        ("a: !!bool maybe", "not valid YAML"),
        ("a: !!timestamp soon", "not valid YAML"),
        ("name: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_mistakes_name_the_place_and_the_fix(content, message):
    with pytest.raises(InputError, match=message):
        parse_document(content, "spec.yaml")
