"""A real one-node SLURM on loopback. Partition `high` pre-empts `low`, the default. It has no accounting database."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.commands import wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
# cred_expire is also how long a requeued job waits.
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=10
GresTypes=gpu
NodeName={host} NodeAddr={address} CPUs=8 RealMemory=16384 Gres=gpu:1
PartitionName=low Nodes=ALL PriorityTier=1 GraceTime=10 Default=YES
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def obstacle():
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        return "SLURM (Debian: slurmctld slurmd slurm-client munge)"
    if os.geteuid():
        return "root, to start SLURM"
    # SLURM binds either to every address or to the host name's.
    return None if socket.gethostbyname(socket.gethostname()).startswith("127.") else "a loopback host name, for SLURM"


class Cluster:
    def __enter__(self):
        self.folder = folder = Path(tempfile.mkdtemp(prefix="slurm", dir="/tmp"))  # A socket's path must be short.
        self.conf, self.daemons = folder / "slurm.conf", []
        self.environment = os.environ | {"SLURM_CONF": str(self.conf)}
        self.host, address = socket.gethostname().split(".")[0], socket.gethostbyname(socket.gethostname())
        with socket.create_server((address, 0)) as first, socket.create_server((address, 0)) as second:
            ports = first.getsockname()[1], second.getsockname()[1]
        self.conf.write_text(CONFIGURATION.format(host=self.host, address=address, ports=ports, folder=folder))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        (folder / "spool").mkdir()
        try:
            self("mungekey", f"--keyfile={folder}/munge.key")
            files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
            self.start("munged", "-F", "--force", *(f"--{key}={folder}/munge.{end}" for key, end in files.items()))
            wait_until((folder / "munge.sock").exists)
            self.start("slurmctld", "-D")
            self.start("slurmd", "-D")
            wait_until(lambda: self("sinfo", "-h", "-p", "low", "-o", "%t", check=False) == "idle")
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        try:
            self("scancel", "--user=root", check=False)
            self.drain()
        finally:
            self.stop()

    def __call__(self, *command, check=True):
        return subprocess.run(command, env=self.environment, capture_output=True, text=True, check=check).stdout.strip()

    def start(self, *command):
        with (self.folder / f"{command[0]}.log").open("w") as log:
            self.daemons.append(subprocess.Popen(command, env=self.environment, stdout=log, stderr=log))

    def stop(self):
        for daemon in reversed(self.daemons):
            daemon.kill()
            daemon.wait()
        shutil.rmtree(self.folder)

    def drain(self):
        wait_until(lambda: not self("squeue", "-h"), seconds=240, every=0.5)

    def job(self, job_id):
        return dict(word.split("=", 1) for word in self("scontrol", "show", "job", job_id).split() if "=" in word)
