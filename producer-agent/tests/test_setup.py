"""Settings, addresses and the state directory."""

import pytest

from memtrade_producer.addresses import advertised_address, listen_address
from memtrade_producer.settings import ProducerSettings
from memtrade_producer.state import StateDirectory
from memtrade_protocol.errors import InvalidInput, MemtradeError
from memtrade_protocol.units import GIB


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    config = tmp_path / "config.toml"
    config.write_text('[producer]\nlend = "1g"\nheadroom = "1g"\nnotice = "1m"\nlisten = 9000')
    monkeypatch.setenv("MEMTRADE_HEADROOM", "2GiB")
    monkeypatch.setenv("MEMTRADE_NOTICE", "2m")
    found = ProducerSettings.load(config, notice="0")
    assert (found.lend, found.headroom, found.notice, found.listen) == (GIB, 2 * GIB, 0, "9000")


@pytest.mark.parametrize(
    ("name", "value"),
    [("lend", "512"), ("headroom", "0"), ("bandwidth", "0"), ("listen", ":70000"), ("name", "")],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(InvalidInput, match=name):
        ProducerSettings.load(**{name: value})


@pytest.mark.parametrize(
    ("setting", "address"),
    [
        ("9000", "0.0.0.0:9000"),
        (":0", "0.0.0.0:0"),
        ("localhost", "127.0.0.1:8471"),
        ("::", "[::]:8471"),
        ("[::1]:9", "[::1]:9"),
    ],
)
def test_a_listening_address_may_leave_parts_out(setting, address):
    assert listen_address(setting, 8471) == address


@pytest.mark.parametrize(
    ("setting", "listening", "address"),
    [
        (None, "0.0.0.0:7", "127.0.0.1:7"),
        (None, "127.0.0.2:7", "127.0.0.2:7"),
        ("127.0.0.3", "0.0.0.0:7", "127.0.0.3:7"),
        (":9", "127.0.0.2:7", "127.0.0.2:9"),
    ],
)
def test_the_advertised_address_is_one_that_can_be_dialled(setting, listening, address):
    assert advertised_address(setting, listening, "http://127.0.0.1:1") == address


def test_the_identity_is_kept_and_only_one_agent_has_it(tmp_path):
    with StateDirectory(tmp_path) as state:
        state.save_producer_id("prd_1")
        with pytest.raises(MemtradeError, match="another agent"), StateDirectory(tmp_path):
            pass
    with StateDirectory(tmp_path) as state:
        assert state.producer_id == "prd_1"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [("", "damaged"), ("[]", "damaged"), ('{"version": 2, "producer_id": {}}', "newer")],
)
def test_an_unreadable_state_file_is_left_as_it_is(tmp_path, content, complaint):
    (tmp_path / "state.json").write_text(content)
    with pytest.raises(InvalidInput, match=complaint), StateDirectory(tmp_path):
        pass
    assert (tmp_path / "state.json").read_text() == content
