# One GPU and eight cores a job. A job that runs out of time or is pre-empted is requeued, and resumes.
defaults:
  - submitit_slurm

gpus_per_node: 1
cpus_per_task: 8
mem_gb: 16
timeout_min: 60
max_num_timeout: 5
setup:
  - export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # srun does not inherit it in Slurm 22.05 to 23.02
