# Every profile starts from these values. Copy the keys you need into a file, and pass it with --cluster.
partition: null     # null leaves it to the cluster
account: null
qos: null
gpus: 0
cpus: 2
memory: 8G
time: "4:00:00"     # for each stretch; a job that needs longer saves and requeues
throttle: null      # most jobs running at once
runs_per_job: 1     # runs that share one job's CPUs and GPUs
stage_to: null      # a node-local folder for the store, such as $SLURM_TMPDIR
setup: []           # shell lines that run before training, such as `module load cuda`
directives: {}      # any other sbatch option: a value, true for a bare flag, null to drop one of ours
