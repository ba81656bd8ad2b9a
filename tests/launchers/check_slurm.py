"""The batch script under a one-node Slurm from Debian's packages, in a network namespace with only loopback."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import dist_convert

SCRIPT = Path(__file__).parents[2] / "cluster" / "slurm" / "convert.sbatch"
CONFIG = """\
ClusterName=check
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
AuthInfo=cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SchedulerParameters=sched_interval=2
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
SESSION = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Without a second address, glibc resolves nothing for Slurm.
slurmctld -D > slurmctld.log 2>&1 &
slurmd -D -N localhost > slurmd.log 2>&1 &
until sinfo -h -o %t 2>/dev/null | grep -qx idle; do sleep 1; done
sbatch --wait --nodes 1 "$@" -q W4A16; echo $? > converted
sbatch --wait --nodes 1 "$@" -q int3; echo $? > refused
"""


def test_failure_is_requeued_and_refusal_is_not(flaky_command, tiny, tmp_path, out):
    if not (shutil.which("slurmctld") and shutil.which("ip")):
        packages = ["slurmctld", "slurmd", "slurm-client", "iproute2"]
        subprocess.run(["apt-get", "update"], check=True)
        subprocess.run(["apt-get", "install", "--yes", "--no-install-recommends", *packages], check=True)
    (tmp_path / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().partition(".")[0], folder=tmp_path))
    path = os.pathsep.join([str(flaky_command.parent), os.path.dirname(sys.executable), os.environ["PATH"]])
    # The process namespace ends the daemons, and all that they started, with the session.
    isolated = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [*isolated, "bash", "-c", SESSION, "session", SCRIPT, tiny, out, "--to", "compressed-tensors"]
    variables = {**os.environ, "PATH": path, "SLURM_CONF": str(tmp_path / "slurm.conf")}
    subprocess.run(command, cwd=tmp_path, env=variables, check=True, timeout=300)

    assert [(tmp_path / name).read_text().strip() for name in ("converted", "refused")] == ["0", "2"]
    assert flaky_command.with_name("calls").read_text().count("\n") == 3
    assert "workers on ray" in (tmp_path / "slurm-1.out").read_text() and dist_convert.verify(out).files
