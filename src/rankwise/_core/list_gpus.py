"""A script that prints the UUID of each GPU that CUDA shows, in CUDA's order.

It has a process of its own, because the driver reads CUDA_VISIBLE_DEVICES once, when it is
initialised, and does not work in a process that is forked after that.
"""

import ctypes


def main() -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return
    for ordinal in range(count.value):
        # Unlike the first version, this one tells apart the instances of a partitioned GPU.
        if driver.cuDeviceGet(ctypes.byref(device), ordinal) or driver.cuDeviceGetUuid_v2(
            uuid, device
        ):
            raise SystemExit(f"the driver does not identify GPU {ordinal}")
        print(uuid.raw.hex())


if __name__ == "__main__":
    main()
