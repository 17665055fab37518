"""The process that claims shards and runs the core on them."""

# For a worker's environment, since PyTorch reads it on import.
TORCH_ENVIRONMENT = {
    # Otherwise it hands some CUDA operators, such as a batch of outer products, to Triton, which
    # needs a C compiler.
    "TORCH_DISABLE_NATIVE_JIT": "1",
    # Huge pages for large tensors, which a virtual machine then fills three times as fast.
    "THP_MEM_ALLOC_ENABLE": "1",
}
