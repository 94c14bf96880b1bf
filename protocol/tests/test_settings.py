import pytest

from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.settings import Settings
from memtrade_protocol.units import GIB, Size


class Lender(Settings):
    section = "producer"

    lend_limit: Size = 0
    name: str = ""


@pytest.fixture
def config(tmp_path):
    return tmp_path / "config.toml"


def test_flags_beat_variables_which_beat_the_file(config, monkeypatch):
    config.write_text('url = "file"\nzone = "file"\n[producer]\nname = "file"')
    monkeypatch.setenv("MEMTRADE_URL", "variable")
    monkeypatch.setenv("MEMTRADE_ZONE", "variable\r")
    monkeypatch.setenv("MEMTRADE_NAME", "")
    settings = Lender.load(config, url="flag", zone=None)
    assert (settings.url, settings.zone, settings.name) == ("flag", "variable", "file")


def test_a_table_applies_only_to_its_own_side(config):
    config.write_text('zone = "shared"\n[producer]\nzone = "own"\n[broker]\nprice = 1')
    assert (Settings.load(config).zone, Lender.load(config).zone) == ("shared", "own")


def test_the_usual_file_is_found(tmp_path, monkeypatch):
    (tmp_path / "memtrade").mkdir()
    (tmp_path / "memtrade/config.toml").write_text('zone = "home"')
    monkeypatch.delenv("MEMTRADE_CONFIG")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert Settings.load().zone == "home"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_is_read_however_it_was_saved(config, encoding, newline):
    lines = ["[Producer]", 'name = "Zürich"', 'Lend-Limit =\xa0"2g"']
    config.write_bytes(newline.join(lines).encode(encoding))
    settings = Lender.load(config)
    assert (settings.name, settings.lend_limit) == ("Zürich", 2 * GIB)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('tokn = "x"', "did you mean token"),
        ("[producer]\nlend_limt = 1", r"\[producer\].*did you mean lend_limit"),
        ("lend_limit = 1", r"belongs under \[producer\]"),
        ("[producer]\nlend_limit = 2GiB", "not valid TOML.*line 2.*quotes"),
        ('[producer]\nlend_limit = "much"', "lend_limit: 'much' is not a size"),
        ("producer = 1", "as a table"),
    ],
)
def test_a_faulty_file_gets_its_cause_and_remedy(config, text, complaint):
    config.write_text(text)
    with pytest.raises(InvalidInput, match=complaint):
        Lender.load(config)


def test_a_named_file_must_exist(config):
    with pytest.raises(InvalidInput, match="cannot read"):
        Settings.load(config)


def test_a_token_is_never_shown(config):
    assert "hush" not in repr(Settings.load(token="hush"))
    config.write_text('token = ["hush"]')
    with pytest.raises(InvalidInput) as refusal:
        Settings.load(config)
    assert "hush" not in str(refusal.value)
