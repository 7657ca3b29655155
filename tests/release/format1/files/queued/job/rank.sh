#!/bin/bash
# One process of the job.
exec >>/frozen/queued/logs/rank-"$OCL_PROCESS_ID".log 2>&1
set -e
cd /frozen || echo "Staying in $PWD."
exec /frozen/bin/python -P -m ocl pretrain /frozen/queued/job/recipe.py --workdir /frozen/queued
