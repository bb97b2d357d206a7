#!/bin/bash
# Runs a one-node Slurm from Debian's slurmctld, slurmd, slurm-client and munge until it is killed,
# or until the command that follows FOLDER has ended.
# It keeps its files in the folder $1. It must be started as root in namespaces of its own, where the
# only network is loopback: unshare --net --uts --pid --mount-proc --kill-child one_node_slurm.sh FOLDER
set -euo pipefail
folder=$1
[[ $$ == 1 ]] || { echo "start this through unshare, as its first lines say" >&2; exit 1; }

hostname localhost
ip link set lo up
# The resolver answers Slurm's IPv4 queries only on a machine with some address besides 127.0.0.1.
ip address add 127.0.0.2/8 dev lo

mkdir "$folder/state" "$folder/spool"
mungekey --create --keyfile="$folder/munge.key"
munged --foreground --force --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
  --pid-file="$folder/munge.pid" --seed-file="$folder/munge.seed" 2>"$folder/munged.log" &
until [[ -S $folder/munge.socket ]]; do sleep 0.1; done

export SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket=$folder/munge.socket
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$(env -u OMP_NUM_THREADS nproc)
PartitionName=test Nodes=localhost Default=YES
END
slurmctld -D 2>"$folder/slurmctld.log" &
slurmd -D 2>"$folder/slurmd.log" &
if (($# > 1)); then
  until [[ $(sinfo 2>/dev/null) == *idle* ]]; do sleep 0.5; done
  "${@:2}"
  exit
fi
wait
