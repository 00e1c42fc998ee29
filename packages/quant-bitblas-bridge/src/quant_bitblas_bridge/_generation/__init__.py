"""Makes operators: BitBLAS writes CUDA source in a child process, nvcc compiles it, and a GPU picks the fastest."""
