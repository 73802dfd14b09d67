#!/usr/bin/env bash
# One sweep on two nodes of four GPUs: `sbatch examples/sweep.slurm`, from an environment with
# compjax[cuda] and a folder that all nodes share. Submit it again to resume.
#SBATCH --job-name=compjax
#SBATCH --nodes=2
#SBATCH --gres=gpu:4
# Under Slurm, JAX gives each process one GPU.
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
# A sweep saves and stops on SIGTERM, so send it two minutes before the limit.
#SBATCH --signal=TERM@120
set -euo pipefail

srun compjax sweep anchor --detect-cluster --out runs/cluster \
    --config.grid.seed="$(seq -s, 0 511)"
