"""Several learning policies as one algorithm: its members share the envs, and nothing else."""
