"""Naming services, and the real `producer harvest` command on generated cgroups."""

import json
import os
import subprocess

import pytest

from memtrade_producer.harvest.launch import launched
from memtrade_producer.harvest.loop import plan_harvest
from memtrade_producer.harvest.targets import cgroup_target, unit_target
from memtrade_producer.journal import Journal
from memtrade_producer.settings import ProducerSettings
from memtrade_protocol.errors import InvalidInput
from memtrade_protocol.units import GIB, MIB
from tests.support.commands import MEMTRADE, Shell, eventually
from tests.support.fake_service import FakeService, set_swap


@pytest.fixture
def service(machine):
    machine.join_cgroup(2, "/agents/ours")
    FakeService(machine, "agents")
    FakeService(machine, "agents/ours")
    set_swap(machine, GIB)
    return FakeService(machine, "system.slice/app.service")


@pytest.fixture
def shell(machine, tmp_path):
    return Shell(MEMTRADE_KERNEL_ROOT=str(machine.root), MEMTRADE_STATE_DIR=str(tmp_path / "state"))


@pytest.fixture
def mock_systemd(machine, monkeypatch):
    """`mock_systemd(program, script)` puts a shell script of that name first on the PATH."""
    (machine.root / "run/systemd/system").mkdir(parents=True)
    monkeypatch.setenv("PATH", f"{machine.root / 'bin'}:{os.environ['PATH']}")

    def install(program, script):
        machine.write(f"bin/{program}", f"#!/bin/sh\n{script}")
        (machine.root / "bin" / program).chmod(0o755)

    return install


@pytest.mark.parametrize(
    "form", ["{}", "{}/", "/system.slice/app.service", "system.slice/app.service"]
)
def test_a_cgroup_is_named_by_its_directory_or_its_place(service, machine, form):
    target = cgroup_target(form.format(service.path), machine.root)
    assert (target.name, target.path) == ("system.slice/app.service", service.path)


def test_a_unit_resolves_whether_or_not_it_runs(service, machine, mock_systemd):
    mock_systemd("systemctl", "echo Id=app.service; echo ControlGroup=/system.slice/app.service")
    assert unit_target("app", machine.root).path == service.path
    mock_systemd("systemctl", "printf 'Id=b.service\nLoadState=loaded\nSlice=a-b.slice\n'")
    assert unit_target("b", machine.root).path.match("cgroup/a.slice/a-b.slice/b.service")
    mock_systemd("systemctl", "echo LoadState=not-found")
    with pytest.raises(InvalidInput, match="no service c"):
        unit_target("c", machine.root)


def test_a_command_is_started_in_a_scope_with_its_words_unchanged(
    service, machine, mock_systemd, tmp_path
):
    words = tmp_path / "words"
    mock_systemd("systemctl", "echo Id=a.scope; echo ControlGroup=/system.slice/app.service")
    mock_systemd("systemd-run", f"printf '%s\\n' \"$@\" > {words}; exec sleep 60")
    with launched(["echo", "a b;"], machine.root, Journal(tmp_path), keep_stdout=False) as started:
        assert started.target.path == service.path
        eventually(lambda: words.exists() and words.read_text().endswith("--\necho\na b;\n"))
    assert started.process.returncode is not None


@pytest.mark.parametrize(
    ("paths", "words"),
    [
        (["/"], "root cgroup"),
        (["agents"], "contains the harvester"),
        (["system.slice/../agents/ours"], "contains the harvester"),
        (["system.slice", "system.slice/app.service"], "overlap"),
        (["system.slice/app.service"] * 2, "overlap"),
        (["system.slice/typo"], "no memory cgroup"),
        ([""], "not a cgroup"),
    ],
)
def test_unsafe_or_unknown_cgroups_are_refused(service, machine, paths, words):
    services = [{"cgroup": path} for path in paths]
    with pytest.raises(InvalidInput, match=words):
        plan_harvest(ProducerSettings(kernel_root=machine.root, services=services), must_run=True)


def test_a_stray_word_starts_no_program(service, shell):
    assert "put -- first" in shell.complaint(
        "producer", "harvest", "--cgroup", service.path, "true"
    )


def test_a_dry_run_says_what_it_would_take_and_changes_nothing(service, shell, tmp_path):
    flags = ["--cgroup", service.path, "--chunk", "32m", "--epoch", "0.05s", "--for", "3s"]
    lines = shell.run("producer", "harvest", *flags, "--dry-run", "--json").splitlines()
    events = [json.loads(line) for line in lines]
    assert [event["event"] for event in events if event["size_bytes"] == 32 * MIB] == [
        "would_reclaim"
    ]
    assert service.read("memory.reclaim") == ""
    assert not (tmp_path / "state").exists()


def test_services_come_from_the_config_file_and_show_in_status(service, shell, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(
        '[producer]\nepoch = "0.05s"\n[[producer.services]]\n'
        'cgroup = "system.slice/app.service"\nname = "[bold]shop"\nchunk = "8MiB"\n'
    )
    command = [*MEMTRADE, "producer", "harvest", "--config", config]
    environment = os.environ | shell.variables
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: service.read("memory.reclaim") == str(8 * MIB))
            table = shell.run("producer", "status")
        finally:
            process.terminate()
        assert "shop: stopped; taken 0" in process.stdout.read()
    assert process.returncode == 0
    assert all(word in table for word in ("[bold]shop", "Taken", "Offered", "Stall", "Back-offs"))
