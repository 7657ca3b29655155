#!/bin/bash
# One process of the job.
exec >>/frozen/study/runs/mask_ratio-0.5_seed-0/logs/rank-"$OCL_PROCESS_ID".log 2>&1
set -e
cd /frozen || echo "Staying in $PWD."
[ -n "$JAX_COMPILATION_CACHE_DIR" ] || export JAX_COMPILATION_CACHE_DIR=/frozen/study/compiled
export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
exec /frozen/bin/python -P -m ocl pretrain /frozen/study/runs/mask_ratio-0.5_seed-0/job/recipe.py --workdir /frozen/study/runs/mask_ratio-0.5_seed-0
