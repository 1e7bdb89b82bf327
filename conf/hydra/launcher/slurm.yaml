# python -m cifar_lab.train -m hydra/launcher=slurm hydra.launcher.partition=NAME seed=0,1,2
# Each job is one Slurm task, which starts its own ranks: set gpus_per_node to trainer.devices.
defaults:
  - submitit_slurm

name: cifar_lab
gpus_per_node: 1
cpus_per_task: 4
mem_gb: 16
timeout_min: 240
max_num_timeout: 3  # a job that runs out of time is queued again, and resumes
array_parallelism: 16
