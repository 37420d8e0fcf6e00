"""The Triton kernels, each beside the function that launches it. Imported only once a tensor is on a GPU.

They use only what Triton's interpreter can run, so that tests without a GPU run the same source: `while` for run-time
bounds, no libdevice, no arithmetic in half precision, and no reliance on how `tl.maximum` treats NaN. No kernel uses
atomics, and no program reads what another of the same launch writes. Their arguments have no annotations,
which Triton would read as types to compile for.
"""
