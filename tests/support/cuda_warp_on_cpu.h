// Warp-wide intrinsics, for cuda_on_cpu.h.
