"""A Debian machine under real systemd, inside the QEMU guest."""

import json
import shlex
from pathlib import Path

from tests.packages.roots import CLEAN_ENVIRONMENT, image_of

# Python starts some 30 times more slowly under emulation, and the cores may be busy too.
PATIENCE_SECONDS = 1200
BOOT = Path(__file__).with_name("boot.sh")
CHANGES = "/run/machine/changes"
CGROUP = "/sys/fs/cgroup/machine"
URL = "https://127.0.0.1:8470"


class Machine:
    def __init__(self, guest, root, packages):
        self.guest, self.root = guest, root
        self._boot_command = shlex.join(map(str, ["bash", BOOT, image_of(root), packages]))

    def boot(self):
        self._boot = self.guest.start(self._boot_command)
        started = self.guest.start(
            f"until read -r init < {CGROUP}/init.scope/cgroup.procs &&"
            " test -S /proc/$init/root/run/systemd/private; do sleep 2; done; echo $init"
        )
        self.guest.wait_until(
            lambda: self._boot.poll() is not None or started.poll() is not None,
            "systemd to start",
            PATIENCE_SECONDS,
            interval=0.5,
        )
        assert self._boot.poll() is None, self._boot.stderr
        self._init = int(started.stdout)
        self.run("systemctl is-system-running --wait")

    def begin_shutdown(self):
        self.run("systemctl --no-block poweroff")

    def wait_until_off(self):
        self._boot.wait(PATIENCE_SECONDS)

    def run(self, command):
        variables = [f"{name}={value}" for name, value in CLEAN_ENVIRONMENT.items()]
        enter = ["nsenter", f"--target={self._init}", "--pid", "--mount", "--cgroup"]
        line = shlex.join([*enter, "env", "-i", *variables, "bash", "-ec", command])
        return self.guest.run(
            f"echo 0 > {CGROUP}/init.scope/cgroup.procs; exec {line}", PATIENCE_SECONDS
        )

    def output(self, command):
        result = self.run(command)
        assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}{self.journal()}"
        return result.stdout.strip()

    def journal(self):
        return self.run("journalctl --no-pager --lines=60 --output=short-monotonic").stdout

    def wait_until(self, condition, what):
        try:
            return self.guest.wait_until(condition, what, PATIENCE_SECONDS / 2, interval=5)
        except TimeoutError as error:
            error.add_note(self.journal())
            raise

    def wait_for(self, command):
        self.wait_until(lambda: self.run(command).returncode == 0, command)

    def unit(self, name, field):
        return self.output(f"systemctl show --value --property={field} {name}")

    def written_paths(self):
        """All that has been made and is still there."""
        listed = self.guest.output(f"find {CHANGES} -printf '%P\\n'").splitlines()
        return {path for path in listed if not (self.root / path).exists()}

    def call(self, token, method, path, body=None):
        """Calls the broker from outside the machine, with curl because Python is slow here."""
        command = ["curl", "--silent", "--show-error", "--fail-with-body", "--retry", "5"]
        command += ["--cacert", "/scratch/broker.crt", "--oauth2-bearer", token, "-X", method]
        command += [f"{URL}/v1{path}", *(["--json", json.dumps(body)] if body else [])]
        return json.loads(self.guest.output(shlex.join(command), PATIENCE_SECONDS) or "null")
