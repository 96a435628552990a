#!/usr/bin/env bash
# All that needs a card: the gpu tests, the timings and an example. It needs CuPy.
set -u
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
# JAX shares the card with CuPy in some tests.
export XLA_PYTHON_CLIENT_PREALLOCATE=false
status=0

nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv,noheader || exit
"$python" -m pytest -m gpu -q -rs --ignore tests/test_estimates.py || status=1
for options in "--shape 32x32x32x32 --floors" "--shape 16x16x16x16" "--shape 8x8x8x8" \
    "--shape 8x8x8x8 --chains 64" "--shape 15x17x19x21" "--shape 24x24x24x24 --group SU2" \
    "--shape 16x16x16x16 --group SU4" "--shape 64x64 --group U1 --chains 256" \
    "--shape 32x32x32x32 --action iwasaki" "--shape 24x24x24x24 --action stout" \
    "--shape 32x32x32x32 --flow wilson" "--shape 32x32x32x32 --heat-bath"; do
    # shellcheck disable=SC2086
    "$python" benchmarks/trajectory.py --device cuda --seconds 2 $options || status=1
done
if "$python" -c "import jax; jax.devices('gpu')" 2>/dev/null; then
    "$python" benchmarks/trajectory.py --device cuda --shape 32x32x32x32 --jax || status=1
fi
for options in "--hopping --shape 32x32x32x32" "--hopping --single --shape 32x32x32x32" \
    "--draws 5" "--shape 16x16x16x32 --steps 12 --draws 2" \
    "--shape 16x16x16x32 --csw 1 --kappa 0.135 --flavours 3 --hasenbusch 0.5 --draws 2"; do
    # shellcheck disable=SC2086
    "$python" benchmarks/fermions.py --device cuda $options || status=1
done
cards=$(nvidia-smi --list-gpus | wc -l)
if [ "$cards" -gt 1 ] && command -v mpiexec >/dev/null; then
    mpiexec -n "$cards" "$python" benchmarks/trajectory.py --device cuda --shape 48x48x48x48 || status=1
fi
for method in hmc nuts; do
    "$python" benchmarks/samplers.py --device cuda --method $method --chains 1024 16384 || status=1
done
"$python" benchmarks/overheads.py --device cuda || status=1
"$python" examples/cupy_workflow.py || status=1
exit $status
