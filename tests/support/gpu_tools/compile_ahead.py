"""Has XLA's GPU compiler build every call for a described GPU, and prints their names."""

import jax
import numpy as np
import pytest
from call_table import TABLE
from jax.experimental import topologies

import rankwise as rw

GPU = """
platform_name: "CUDA"
device_description_str: "A100"
dnn_version_info { major: 9 minor: 8 }
gpu_device_info {
  cuda_compute_capability { major: 8 }
  core_count: 108 fpus_per_core: 64 clock_rate_ghz: 1.4
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 166912
  shared_memory_per_core: 167936 l2_cache_size: 41943040
  device_memory_size: 80000000000 memory_bandwidth: 2000000000000
}
"""


def main():
    jax.devices()  # Loads the plugin.
    device = topologies.get_topology_desc("", "cuda", target_config=GPU, topology="1x1x1").devices[
        0
    ]
    x = jax.ShapeDtypeStruct((1, 2), np.float32, sharding=jax.sharding.SingleDeviceSharding(device))
    with pytest.raises(
        jax.errors.JaxRuntimeError, match="no_handler"
    ):  # So a handler is looked up.
        jax.jit(jax.ffi.ffi_call("no_handler", x)).lower(x).compile()
    for name, row in TABLE.items():
        # The result is unused, and the calls have to stay all the same.
        lowered = rw.jit(lambda x: (row.call(x), None)[1], keep_unused=True).lower(x)
        calls = lowered.compile().as_text().count('custom_call_target="rankwise"')
        assert calls == lowered.as_text().count("@rankwise("), name
        assert calls > 0 or name == "halo_exchange"  # One rank has no neighbours.
        print(name)
